"""The model families, by the `model_type` of their configs."""

from dataclasses import replace

from forerun.config.model_fields import Fields
from forerun.errors import ModelError
from forerun.families.base import Family
from forerun.families.gpt2 import Gpt2
from forerun.families.llama import Llama
from forerun.families.mistral import Mistral
from forerun.families.qwen2 import Qwen2
from forerun.families.qwen3 import Qwen3

__all__ = ["Family", "read_family"]

_FAMILIES: dict[str, type[Family]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


def read_family(model: str, config: Fields, max_model_len: int | None = None) -> Family:
    """Refuses a config that we cannot run."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise config.invalid("model_type", "the name of a family")
    if model_type not in _FAMILIES:
        raise ModelError(
            f"{model} has the architecture {model_type!r}, which Forerun does not implement. "
            f"Choose a model of one of these families: {', '.join(_FAMILIES)}."
        )
    family = _FAMILIES[model_type]
    config.allow_only("architectures", [[], *([name] for name in family.architectures)])
    config.allow_only("is_causal", [True])
    config.allow_only("per_layer_config", [{}])
    return family(replace(config, values=family.defaults | config.values), max_model_len)
