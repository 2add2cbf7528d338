"""The data that models hand to `Ops`. Activations are float32 tensors of shape [rows, width] on every back end."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

Storage = Literal["float32", "float16", "bfloat16", "int8", "int4"]
Activation = Literal["none", "swiglu", "gelu_tanh"]

QUANTIZATION_GROUP = 32
"""Consecutive inputs of one output that share a scale."""


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm, or layer norm if it has a bias. Both tensors are float32."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Linear:
    """A matrix with its bias and activation. Each back end adds the weights, in a layout of its own."""

    inputs: int
    outputs: int
    """Width of the result: for SwiGLU, half the matrix's rows."""
    activation: Activation
    storage: Storage
    nbytes: int


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotates element i of a head with element i + head_dim / 2, by float32(position) * frequencies[i]."""

    frequencies: Tensor
    gain: float = 1.0
    """Multiplies the cosine and the sine."""


@dataclass(frozen=True, eq=False)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None
    """A row sees only this many positions, its own included."""
    query_norm: Norm | None = None
    """An RMS norm over each head, before the rotation. So is `key_norm`."""
    key_norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class Block:
    """One pre-norm transformer layer."""

    attention_norm: Norm
    qkv: Linear
    attention: Attention
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


@dataclass(frozen=True, eq=False)
class Pages:
    """Keys and values, each [layers, pages, kv_heads, ...]. The layout of a head's page is the back end's own.

    A slot that was never written holds arbitrary bits.
    """

    keys: Tensor
    values: Tensor


@dataclass(frozen=True, eq=False)
class Batch:
    """The rows of one pass, grouped by sequence. All tensors are int64.

    A sequence numbers its slots from 0: slot s lies in page `page_table[sequence, s // PAGE_SLOTS]`. A row sees the
    slots below its `prefix`, then slot `prefix + i` for each bit i of its `mask`. In that order they hold positions
    0, 1, 2 and so on, ending with the row's own. A row of ordinary text has `prefix = slot + 1` and no mask.
    """

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    prefixes: Tensor
    masks: Tensor
    starts: Tensor
    """[sequences + 1]: sequence i owns rows `starts[i]` to `starts[i + 1]`."""
    page_table: Tensor
    """[sequences, most pages], padded with zeros."""


class Draw(NamedTuple):
    """How to choose from one row of logits. The filters apply in this order: `min_p`, `top_k`, `top_p`.

    Each judges the softmax of logits / temperature over what the filters before it left, and keeps or drops tokens
    with equal logits together. `top_p` keeps a token if the likelier ones hold less than `top_p`. At temperature 0
    there is no noise and no filter.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0
    """64 bits that select the noise; see `ops.noise`."""
