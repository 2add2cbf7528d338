"""The contract of a back end."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from platform import libc_ver
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.ops.blocks import BlockFormat, MatrixPart
from forerun.ops.devices import platform_of
from forerun.ops.operations import Columns
from forerun.ops.parameters import Parameters
from forerun.ops.platform import Platform
from forerun.ops.program import Program
from forerun.ops.state import KeyValues, Recurrent, State
from forerun.ops.types import (
    WEIGHT_BYTES,
    Activation,
    Batch,
    Choices,
    Linear,
    LinearStack,
    Pages,
    RowSamplingParams,
    States,
    Storage,
)
from forerun.paging.layout import StateSlots
from forerun.step import MAX_GUESSES


class Frame(ABC):
    """The values of one pass through a program."""

    @abstractmethod
    def run(self, first: int, end: int) -> None:
        """Run these operations, passing over those that are no `Kernel`. It reads nothing back from a device."""

    @abstractmethod
    def read(self, value: Columns) -> Tensor:
        """The result is valid until the last operation that uses the value has run; the program's output, for good."""

    @abstractmethod
    def write(self, value: Columns, tensor: Tensor) -> None:
        """Set a whole buffer. The tensor is not changed."""


Executable = Callable[[int, Batch | None, State], Frame]
"""Begins a pass over this many rows. A program that depends on no token, position or state needs no batch."""

AddUp = Callable[[Tensor, Tensor], None]
"""Adds every rank's first tensor to the second, in rank order."""

PackedBytes = Callable[[int, int, BlockFormat | None, Storage], float]
Results = list[Tensor]


class Pass(NamedTuple):
    """A stretch of a program, as `Graphs` sees it."""

    launch: Callable[[Sequence[Tensor], Batch | None, State], Results]
    """Runs it eagerly. Each input and each result has one row for each row of the pass."""
    key: Hashable
    """Tells it from the other stretches of its program."""
    row_bytes: int
    """Of one row of all its results."""
    add_up: AddUp | None


class Graphs(ABC):
    """Captures passes when they first run, and replays them from then on. All ranks must make the same calls."""

    buckets: Sequence[int]
    """The row counts that passes are padded to, in ascending order."""
    fault: str | None = None
    """Why a capture failed, after which every pass runs eagerly."""

    @abstractmethod
    def run(self, owner: object, work: Pass, inputs: Sequence[Tensor], batch: Batch | None, state: State) -> Results:
        """What `work.launch` would give, bit for bit. Its graphs live as long as `owner`."""


class Ops(ABC):
    """Kernels. A row's result does not depend on which other rows are there, bit for bit (the reference excepted)."""

    name: str
    draft_model_storage: Storage = "int8"
    """What a draft model is rounded to by default."""
    device: torch.device
    graphs: Graphs | None = None
    """Every `Replay` goes through these. Set them before any cache is made."""
    can_capture = False
    """Whether `new_graphs` gives any."""
    has_self_check = False
    """Whether `forerun doctor` can try its kernels against the reference."""
    needs_self_check = False
    """Whether its kernels are compiled for the device in hand, and so must be tried there before they are trusted."""
    has_int8_cache = True
    fast_prefill = False
    """Whether even a step full of prompt tokens is too short to hold up other requests' streams."""

    @cached_property
    def platform(self) -> Platform:
        """The device's memory, synchronisation and default sizes."""
        return platform_of(self.device)

    @property
    def arithmetic(self) -> tuple[object, ...]:
        """Differs between any two back ends, or machines, on which the same source might give other bits."""
        libraries = torch.__version__, np.__version__, libc_ver()
        return self.name, self.platform.name, torch.backends.cpu.get_cpu_capability(), libraries

    def new_graphs(self, most_rows: int, most_pages: int) -> Graphs | None:
        """For passes of up to `most_rows` rows, whose sequences have up to `most_pages` pages."""
        return None

    def with_graphs(self, graphs: Graphs | None) -> Self:
        """The same kernels, with other graphs or none."""
        twin = copy.copy(self)
        twin.graphs = graphs
        return twin

    def tile_faults(self) -> dict[str, str | None]:
        """For each optional tile of the matmul that was tried on this device, why some matrix does without it."""
        return {}

    @staticmethod
    def packed_bytes(rows: int, inputs: int, form: BlockFormat | None, storage: Storage) -> float:
        """The memory that `pack` needs for a matrix: in blocks of `form`, or without one in the floats of `storage`."""
        return rows * inputs * (form.weight_bytes if form else WEIGHT_BYTES[storage])

    @abstractmethod
    def pack(
        self, parts: Sequence[MatrixPart], storage: Storage, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        """Copy, round and lay out a matrix whose rows are those of `parts`, each [outputs, inputs] on the host.

        Floats are rounded to `storage`. A quantized part keeps its own values, and parts may differ in format.

        A gated activation takes the gate's rows and then the up projection's. The result keeps no reference to `parts`.
        """

    def stack(self, experts: Sequence[Linear]) -> Linear:
        """Join the matrices of a layer's experts, which are all of one shape."""
        first, nbytes = experts[0], sum(expert.nbytes for expert in experts)
        return LinearStack(first.inputs, first.outputs, first.activation, first.storage, nbytes, tuple(experts))

    @abstractmethod
    def bind(self, program: Program, parameters: Parameters) -> Executable: ...

    @abstractmethod
    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        """These rows of the matrix, so that tied embeddings are stored once."""

    @abstractmethod
    def linear(self, x: Tensor, weights: Linear) -> Tensor:
        """activation(x @ weights.T + bias), with the bits that a program's product has."""

    def new_pages(self, kind: KeyValues, layers: int, pages: int, dtype: torch.dtype) -> Pages:
        """A KV cache whose host memory is not touched until it is used. With graphs, it has a spare page at its end."""
        if not self.graphs:
            return self._new_pages(kind, layers, pages, dtype)
        return replace(self._new_pages(kind, layers, pages + 1, dtype), spare=pages)

    @abstractmethod
    def _new_pages(self, kind: KeyValues, layers: int, pages: int, dtype: torch.dtype) -> Pages: ...

    def new_states(self, kind: Recurrent, layers: int, running: int, saved: int) -> States:
        """The same for recurrent state. Only the first `running` slots can have guesses."""
        committed = torch.empty(layers, running + saved, kind.state_floats, dtype=torch.float32, device=self.device)
        return States(committed, committed.new_empty(layers, running, MAX_GUESSES, kind.record_floats))

    @abstractmethod
    def move(self, pages: Pages, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copy slots, numbered `page * PAGE_SLOTS + offset`, in every layer. No source is an earlier destination."""

    @abstractmethod
    def advance(self, kind: Recurrent, states: States, slots: StateSlots, end: int, path: Sequence[int]) -> None:
        """Apply these guesses' records, in order and in every layer, to the state of a text of `end` tokens.

        That gives the bits that reading them as text would, and saves the state on the way as `slots` asks. A guess
        has the number of its mask's highest bit.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[RowSamplingParams], count: int = 1) -> Choices:
        """For each row, the `count` best tokens that pass its filters.

        The first is an exact sample. Ties go to the lower id, and a logit of -inf is never chosen. A row that holds
        NaN or +inf gives only padding.
        """


class MappingOps(Ops):
    """A back end that can multiply by a packed matrix wherever it lies, such as in a mapped file."""

    layout: str
    """Differs between any two back ends that might pack a matrix differently."""
    threads: int

    @property
    def arithmetic(self) -> tuple[object, ...]:
        return *super().arithmetic, self.layout

    @abstractmethod
    def export(self, matrix: Linear) -> tuple[str, list[NDArray[np.uint8]]]:
        """A description of what `pack` gave, and its memory. Only `adopt` can make sense of either."""

    @abstractmethod
    def adopt(self, description: str, memory: Sequence[NDArray[np.uint8]]) -> Linear:
        """The matrix that a back end of the same `layout` exported. Each array must begin at a multiple of 64 bytes."""
