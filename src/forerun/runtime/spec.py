"""A model's sizes, known before its weights are."""

from dataclasses import dataclass

from forerun.ops.types import QUANTIZATION_GROUP, Storage
from forerun.step import PAGE_SLOTS

_SCALE_BYTES = 2 / QUANTIZATION_GROUP
_BYTES: dict[Storage, float] = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int8": 1 + _SCALE_BYTES,
    "int4": 0.5 + _SCALE_BYTES,
}


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    tied: bool
    """The embeddings are the output layer's rows."""
    dtype: Storage
    """How the checkpoint stores its weights."""
    gated_mlp: bool = True
    learned_positions: bool = False

    @property
    def layer_weights(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        mlp = (3 if self.gated_mlp else 2) * self.intermediate_size
        return self.hidden_size * (attention + mlp)

    @property
    def pass_flops(self) -> int:
        """Arithmetic of the layers for one row, without attention over the context or the output layer."""
        return 2 * self.layers * self.layer_weights

    @property
    def attention_flops(self) -> int:
        """Arithmetic of one row on one token of its context."""
        return 4 * self.layers * self.heads * self.head_dim

    def weight_bytes(self, storage: Storage, output_storage: Storage | None = None) -> int:
        """Memory for the matrices. Norms, biases and a back end's padding add a little."""
        table_rows = (1 if self.tied else 2) * self.vocab_size + (self.context if self.learned_positions else 0)
        tables = table_rows * _BYTES[output_storage or table_storage(storage)]
        return round(self.layers * self.layer_weights * _BYTES[storage] + self.hidden_size * tables)

    def page_bytes(self, dtype: Storage) -> int:
        """Memory for one page of keys and values, over all layers."""
        return round(2 * self.layers * self.kv_heads * PAGE_SLOTS * self.head_dim * _BYTES[dtype])


def matrix_bytes(weights: int, storage: Storage) -> int:
    return round(weights * _BYTES[storage])


def table_storage(storage: Storage) -> Storage:
    """The default for the embeddings and the output layer, whose errors reach the logits undamped."""
    return "int8" if storage == "int4" else storage
