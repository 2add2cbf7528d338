"""The C++ core. Arrays must be contiguous. A bad shape or index raises ValueError, and a bad dtype TypeError."""

import enum
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Indices: TypeAlias = NDArray[np.int64]
_Bytes: TypeAlias = NDArray[np.uint8]
_Norm: TypeAlias = tuple[_Floats, float, _Floats | None] | None  # weight, eps, bias
_Batch: TypeAlias = tuple[_Indices, ...]  # positions, slots, prefixes, masks, starts, page table

GROUP: int
PAGE_SLOTS: int

def instruction_sets() -> list[str]:
    """Those that this machine runs, fastest first."""

class Storage(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3
    int4 = 4

class Activation(enum.Enum):
    none = 0
    swiglu = 1
    gelu_tanh = 2

class Weights:
    @property
    def outputs(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

class Attention:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        window: int | None,
        frequencies: _Floats | None,
        gain: float,
        query_norm: _Norm,
        key_norm: _Norm,
    ) -> None: ...

class Pages:
    def __init__(self, keys: _Bytes, values: _Bytes, storage: Storage) -> None: ...

class Stack:
    def __init__(
        self, layers: Sequence[tuple[_Norm, Weights, Attention, Weights, _Norm, Weights, Weights]]
    ) -> None: ...

class Core:
    def __init__(self, isa: str, threads: int) -> None: ...
    def value_dim(self, head_dim: int) -> int: ...
    def pack(
        self,
        parts: Sequence[tuple[_Bytes, Storage]],
        inputs: int,
        storage: Storage,
        bias: _Floats | None,
        activation: Activation,
    ) -> Weights:
        """Raises OverflowError if the storage cannot hold a weight."""
    def embed(self, table: Weights, tokens: _Indices, out: _Floats) -> None: ...
    def linear(self, x: _Floats, weights: Weights, norm: _Norm, y: _Floats, add: bool) -> None: ...
    def attend(
        self, qkv: _Floats, attention: Attention, pages: Pages, layer: int, batch: _Batch, out: _Floats
    ) -> None: ...
    def run(self, stack: Stack, layers: Sequence[int], x: _Floats, pages: Pages, batch: _Batch) -> None: ...
    def move(self, pages: Pages, sources: Sequence[int], destinations: Sequence[int]) -> None: ...
    def choose(
        self, logits: _Floats, draws: Sequence[tuple[float, int, float, float, int]], count: int
    ) -> list[list[tuple[int, float]]]: ...
