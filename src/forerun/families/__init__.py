"""The model families, by the `model_type` of their configs."""

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config.model_fields import Fields
from forerun.errors import ModelError
from forerun.families.base import Family
from forerun.families.gpt2 import Gpt2
from forerun.families.llama import Llama
from forerun.families.mistral import Mistral
from forerun.families.qwen2 import Qwen2
from forerun.families.qwen3 import Qwen3
from forerun.ops.base import Ops
from forerun.ops.types import Storage
from forerun.runtime.loader import Loader
from forerun.runtime.sharding import Shard, ShardLoader
from forerun.runtime.spec import ModelSpec, table_storage
from forerun.runtime.transformer import Transformer

__all__ = ["load_model", "read_spec"]

_FAMILIES: dict[str, type[Family]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    """Needs no weights. Refuses a config that we cannot run."""
    return _read_family(checkpoint).spec


def load_model(
    checkpoint: Checkpoint,
    ops: Ops,
    dtype: Storage,
    quantization: Storage | None = None,
    output_storage: Storage | None = None,
    shard: Shard | None = None,
) -> Transformer:
    """Fetch the weights if need be, and pack them. `output_storage` is for the embeddings and the output layer.

    A `shard` runs only as part of a `ShardedTransformer`.
    """
    family = _read_family(checkpoint)
    checkpoint.fetch_weights()
    storage = quantization or dtype
    settings = checkpoint, ops, dtype, storage, output_storage or table_storage(storage)
    loader = ShardLoader(shard, *settings) if shard else Loader(*settings)
    model = family.load(loader)
    loader.check_all_used()
    return model


def _read_family(checkpoint: Checkpoint) -> Family:
    config = Fields(checkpoint.config, f"the config.json of {checkpoint.source.name}")
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise config.invalid("model_type", "the name of a family")
    if model_type not in _FAMILIES:
        raise ModelError(
            f"{checkpoint.name} has the architecture {model_type!r}, which Forerun does not implement. "
            f"Choose a model of one of these families: {', '.join(_FAMILIES)}."
        )
    family = _FAMILIES[model_type]
    config.allow_only("architectures", [[], *([name] for name in family.architectures)])
    config.allow_only("is_causal", [True])
    config.allow_only("per_layer_config", [{}])
    return family(config)
