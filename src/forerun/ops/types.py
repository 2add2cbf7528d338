"""The data that crosses `Ops`. Activations are float32 tensors of shape [rows, width] on every back end."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.ops.transfer import HOST, upload

Storage = Literal["float32", "float16", "bfloat16", "int8", "int5", "int4"]
"""Only the C++ core has int5, which it gives to draft models."""

Activation = Literal["none", "gelu_tanh", "relu2", "swiglu", "geglu", "clamped_swiglu"]
"""relu2 is max(x, 0)². The last three take a gate g and an up projection u. They give silu(g) * u, gelu_tanh(g) * u,
and g * sigmoid(1.702 g) * (u + 1) with g at most 7 and u within ±7."""

QUANTIZATION_GROUP = 32
"""Consecutive inputs of one output that share a scale."""

WEIGHT_BYTES: dict[Storage, float] = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int8": 1 + 2 / QUANTIZATION_GROUP,
    "int5": 0.625 + 2 / QUANTIZATION_GROUP,
    "int4": 0.5 + 2 / QUANTIZATION_GROUP,
}
"""For each weight, with its share of a float16 scale."""

BAND = 64
"""Outputs that lie together on the CUDA back end, which pads a matrix to whole bands and steps."""

HEAD_SCALE_BYTES = 4
"""In an int8 cache, each head's key and value of each token has a float32 scale, which makes its largest number 127."""

LONG_TEXT = 1 << 40
"""Added to the position of each row of a text that takes LongRoPE's long frequencies, so that one pass can mix both."""


def step_inputs(storage: Storage) -> int:
    """Inputs that lie together in a band. float32 does without tensor cores, so a step has to fit in registers."""
    return 32 if storage == "float32" else 128


def is_gated(activation: Activation) -> bool:
    return activation not in ("none", "gelu_tanh", "relu2")


@dataclass(frozen=True, eq=False)
class Linear:
    """A matrix with its bias and activation. Each back end adds the weights, in a layout of its own."""

    inputs: int
    outputs: int
    """Width of the result: with a gate, half the matrix's rows."""
    activation: Activation
    storage: Storage
    nbytes: int


@dataclass(frozen=True, eq=False)
class LinearStack(Linear):
    """A matrix of one shape for each expert. `nbytes` counts them all."""

    experts: tuple[Linear, ...]


@dataclass(frozen=True, eq=False)
class Pages:
    """Keys and values, each [layers, pages, kv_heads, ...]. The layout of a head's page is the back end's own.

    A slot that was never written holds arbitrary bits.
    """

    keys: Tensor
    values: Tensor
    spare: int | None = field(default=None, kw_only=True)
    """A page that no sequence holds, for the rows with which a graph pads its pass."""


@dataclass(frozen=True, eq=False)
class States:
    """The float32 state of convolutions or recurrences. What follows the axes named here is the back end's own."""

    committed: Tensor
    """[layers, slots, ...]: the state after a text. A slot that was never written holds arbitrary bits."""
    records: Tensor
    """[layers, slots of running sequences, MAX_GUESSES, ...]: what each guess would do to the state."""


@dataclass(frozen=True, eq=False)
class Batch:
    """The rows of one pass, grouped by sequence. All tensors are int64.

    A sequence numbers its slots from 0: slot s lies in page `page_table[sequence, s // PAGE_SLOTS]`. A row sees the
    slots below its `prefix`, then slot `prefix + i` for each bit i of its `mask`. In that order they hold positions
    0, 1, 2 and so on, ending with the row's own. A row of ordinary text has `prefix = slot + 1` and no mask. A
    sequence's text comes before its guesses, and a guess comes after its ancestors, in this pass or an earlier one.

    Attention goes by `prefixes` and `masks` alone, and counts a window back from the last slot that a row sees. So a
    drafter's row may see the whole of its block, or stand one position past the keys that it sees.
    """

    tokens: Tensor
    positions: Tensor
    """Plus `LONG_TEXT` in the rows of a long text. A model with recurrent state or learnt positions has none."""
    slots: Tensor
    prefixes: Tensor
    masks: Tensor
    starts: Tensor
    """[sequences + 1]: sequence i owns rows `starts[i]` to `starts[i + 1]`."""
    page_table: Tensor
    """[sequences, most pages], padded with zeros."""
    window_table: Tensor
    """The same for the sliding layers. An entry that no row sees names some page that holds arbitrary bits."""
    states: Tensor
    """[sequences, 4]: each one's `StateSlots`. If `own` is -1, its rows touch no state and their results are 0."""

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def table_shape(self) -> tuple[int, ...]:
        """The sequences, and the most pages that one has."""
        return self.page_table.shape

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in _BATCH_FIELDS}

    def replace(self, **changed: Tensor) -> "Batch":
        return Batch(**self.tensors() | changed)

    def arrays(self) -> Sequence[NDArray[np.int64]]:
        """The fields in their order, on the host."""
        return [tensor.cpu().contiguous().numpy() for tensor in self.tensors().values()]


_BATCH_FIELDS = [each.name for each in fields(Batch)]


class HostBatch(Batch):
    """It goes to its device only when a field is read: the C++ core and graphs take the arrays as they are."""

    _arrays: Sequence[NDArray[np.int64]]
    _device: torch.device

    def __init__(self, arrays: Sequence[NDArray[np.int64]], device: torch.device = HOST) -> None:
        vars(self).update(_arrays=arrays, _device=device)  # past the frozen base class's slow `__setattr__`

    def __getattr__(self, name: str) -> Tensor:
        if name not in _BATCH_FIELDS:
            raise AttributeError(name)
        return self._tensors[_BATCH_FIELDS.index(name)]

    @cached_property
    def _tensors(self) -> list[Tensor]:
        """All fields travel in one copy."""
        arrays = self._arrays
        numbers = upload(np.concatenate([each.ravel() for each in arrays]), self._device)
        parts = numbers.split([each.size for each in arrays])
        return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]

    @property
    def table_shape(self) -> tuple[int, ...]:
        return self._arrays[_BATCH_FIELDS.index("page_table")].shape

    @property
    def rows(self) -> int:
        return len(self._arrays[0])

    def arrays(self) -> Sequence[NDArray[np.int64]]:
        return self._arrays


class RowSamplingParams(NamedTuple):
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


NO_TOKEN = -1


class Choices(NamedTuple):
    """The best tokens of some rows of logits, as [rows, count] arrays on the host. Each row's best comes first."""

    tokens: NDArray[np.int64]
    """A row that has fewer is padded with `NO_TOKEN`."""
    scores: NDArray[np.float32]
    """Logit + temperature * noise, or -inf for padding."""
