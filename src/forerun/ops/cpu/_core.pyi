"""The C++ core. Arrays must be contiguous. A bad shape or index raises ValueError, and a bad dtype TypeError."""

import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Indices: TypeAlias = NDArray[np.int64]
_Bytes: TypeAlias = NDArray[np.uint8]
_Norm: TypeAlias = tuple[_Floats, _Floats, float]  # weight, bias, eps
_Operand: TypeAlias = tuple[int, int, int, int]  # Columns in program.h
_Seat: TypeAlias = tuple[Sequence[int], int]
_Slots: TypeAlias = tuple[int, int, int, int]

GROUP: int
PAGE_SLOTS: int

def node_offsets(
    address: int, bytes: int, before: int, job_bytes: int, seats: Sequence[_Seat]
) -> list[tuple[int, int, int]]:
    """The first byte, the end and the node of each part into which `Core.place` would divide a matrix there.

    Its job reads `job_bytes`, of which `before` come before the matrix.
    """

def instruction_sets() -> list[str]:
    """Those that this machine runs, fastest first."""

class Storage(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3
    int5 = 4
    int4 = 5

class Activation(enum.Enum):
    none = 0
    gelu_tanh = 1
    relu2 = 2
    swiglu = 3
    geglu = 4
    clamped_swiglu = 5

class Function(enum.Enum):
    identity = 0
    silu = 1
    sigmoid = 2
    gelu_tanh = 3
    tanh = 4
    signed_sqrt = 5

class Offset(enum.Enum):
    none = 0
    minimum = 1
    zero_point = 2

class Format:
    """ops.blocks.BlockFormat, with a block that is a multiple of 32."""

    def __init__(
        self,
        bits: int,
        block: int,
        group: int,
        zero: int,
        offset: Offset,
        scale_type: Storage,
        fp8: bool,
        table: Sequence[int],
        /,
    ) -> None: ...
    @property
    def has_layout(self) -> bool: ...

class Weights:
    @property
    def outputs(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def describe(self) -> bytes: ...
    def memory(self) -> list[_Bytes]:
        """The bytes of each piece, not copied."""

class Pages:
    def __init__(self, keys: _Bytes, values: _Bytes, storage: Storage) -> None: ...

class States:
    def __init__(self, committed: _Floats, records: _Floats) -> None: ...

class Program:
    """Each method adds a step of program.h. An empty array, or an operand of zeros, is one that is absent."""

    def __init__(self, core: Core, row_floats: int, /) -> None: ...
    def skip(self) -> None: ...
    def embed(self, out: _Operand, table: Weights, by_position: bool, first: int, whole: int, /) -> None: ...
    def normalize(self, out: _Operand, x: _Operand, mean_square: _Operand, norm: _Norm, /) -> None: ...
    def dot(self, out: _Operand, first: _Operand, second: _Operand, scale: float, /) -> None: ...
    def join(self, out: _Operand, parts: Sequence[_Operand], /) -> None: ...
    def product(self, out: _Operand, x: _Operand, residual: _Operand, weights: Weights, norm: _Norm, /) -> None: ...
    def rotate(
        self,
        out: _Operand,
        x: _Operand,
        head_dim: int,
        frequencies: _Floats,
        gain: float,
        long_frequencies: _Floats,
        shift: int,
        /,
    ) -> None: ...
    def position_gain(self, out: _Operand, beta: float, period: int, /) -> None: ...
    def store(self, keys: _Operand, values: _Operand, storage: int, layer: int, sliding: bool, /) -> None: ...
    def attend(
        self,
        out: _Operand,
        queries: _Operand,
        storage: int,
        layer: int,
        window: int,
        scale: float,
        sinks: _Floats,
        last: int,
        selection: _Operand,
        group: int,
        /,
    ) -> None: ...
    def select(self, out: _Operand, queries: _Operand, storage: int, layer: int, group: int, /) -> None: ...
    def route(self, out: _Operand, logits: _Operand, renormalize: bool, scales: _Floats, /) -> None: ...
    def sigmoid_route(
        self, out: _Operand, logits: _Operand, renormalize: bool, bias: _Floats, eps: float, /
    ) -> None: ...
    def experts(
        self,
        out: _Operand,
        x: _Operand,
        routing: _Operand,
        residual: _Operand,
        up: Sequence[Weights],
        down: Sequence[Weights],
        /,
    ) -> None: ...
    def convolve(
        self, out: _Operand, x: _Operand, storage: int, layer: int, weight: _Floats, bias: _Floats, /
    ) -> None: ...
    def recur(
        self,
        out: _Operand,
        queries: _Operand,
        keys: _Operand,
        values: _Operand,
        beta: _Operand,
        step: _Operand,
        storage: int,
        layer: int,
        key_dim: int,
        log_rate: _Floats,
        step_bias: _Floats,
        /,
    ) -> None: ...
    def selective_scan(
        self,
        out: _Operand,
        queries: _Operand,
        keys: _Operand,
        values: _Operand,
        step: _Operand,
        storage: int,
        layer: int,
        key_dim: int,
        log_rate: _Floats,
        step_bias: _Floats,
        skip: _Floats,
        /,
    ) -> None: ...
    def map(self, out: _Operand, x: _Operand, function: Function, scale: float, weight: _Floats, /) -> None: ...
    def combine(self, out: _Operand, first: _Operand, second: _Operand, multiply: bool, /) -> None: ...

class Core:
    def __init__(self, isa: str, seats: Sequence[_Seat]) -> None: ...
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
    def pack_quantized(
        self,
        parts: Sequence[Sequence[_Bytes]],
        inputs: int,
        format: Format,
        order: _Indices | None,
        bias: _Floats | None,
        activation: Activation,
    ) -> Weights:
        """A part has the fields of QuantizedRow in kernels.h. Raises OverflowError for a value out of range."""
    def join(self, parts: Sequence[Weights], activation: Activation) -> Weights:
        """The parts have no activation, and none holds both gates and up projections."""
    def adopt(self, description: bytes, memory: Sequence[_Bytes]) -> Weights:
        """The description must come from this build and instruction set. The arrays are kept alive, and only read."""
    def embed(self, table: Weights, tokens: _Indices, out: _Floats) -> None: ...
    def linear(self, x: _Floats, weights: Weights, y: _Floats) -> None: ...
    def run(
        self,
        program: Program,
        first: int,
        end: int,
        rows: int,
        buffers: _Floats,
        batch: tuple[_Indices, ...] | None,
        pages: Sequence[Pages],
        recurrent: Sequence[States],
    ) -> None:
        """`batch` has the fields of ops.types.Batch."""
    def advance_convolution(
        self, states: States, slots: _Slots, end: int, path: Sequence[int], kind: tuple[int, int], /
    ) -> None: ...
    def advance_recurrence(
        self, states: States, slots: _Slots, end: int, path: Sequence[int], kind: tuple[int, int, int], /
    ) -> None: ...
    def move(self, pages: Pages, sources: Sequence[int], destinations: Sequence[int]) -> None: ...
    def place(self, program: Program) -> None:
        """Moves each matrix to the NUMA nodes of the threads that will read it."""
    def record_jobs(self, body: Callable[[], object]) -> tuple[list[tuple[int, int, int, float]], int]: ...
    def sample(
        self,
        logits: _Floats,
        draws: Sequence[tuple[float, int, float, float, int]],
        tokens: NDArray[np.int64],
        scores: _Floats,
    ) -> None: ...
