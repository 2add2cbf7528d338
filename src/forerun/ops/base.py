"""The contract of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.ops.blocks import MatrixPart
from forerun.ops.operations import Columns
from forerun.ops.parameters import Parameters
from forerun.ops.program import Program
from forerun.ops.state import KeyValues, Recurrent, State
from forerun.ops.types import Activation, Batch, Draw, Linear, LinearStack, Pages, States, Storage
from forerun.step import StateSlots


class Frame(ABC):
    """The values of one pass through a program."""

    @abstractmethod
    def run(self, first: int, end: int) -> None:
        """Run these operations, passing over taps and sums across ranks. It reads nothing back from a device."""

    @abstractmethod
    def read(self, value: Columns) -> Tensor:
        """The result is valid until the last operation that uses the value has run; the program's output, for good."""

    @abstractmethod
    def write(self, value: Columns, tensor: Tensor) -> None:
        """Set a whole buffer. The tensor is not changed."""


Executable = Callable[[int, Batch | None, State], Frame]
"""Begins a pass over this many rows. A program that depends on no token, position or state needs no batch."""


class Ops(ABC):
    """Kernels. A row's result does not depend on which other rows are there, bit for bit (the reference excepted)."""

    name: str
    device: torch.device
    can_capture = False
    """Whether its passes can be captured as CUDA graphs."""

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

    @abstractmethod
    def new_pages(self, kind: KeyValues, layers: int, pages: int, dtype: torch.dtype) -> Pages:
        """A cache whose host memory is not touched until it is used."""

    @abstractmethod
    def new_states(self, kind: Recurrent, layers: int, running: int, saved: int) -> States:
        """The same for recurrent state. Only the first `running` slots can have guesses."""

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
    def choose(self, logits: Tensor, draws: Sequence[Draw], count: int = 1) -> list[list[tuple[int, float]]]:
        """For each row, the `count` best (token, logit + temperature * noise) that pass its filters, best first.

        The first is an exact sample. Ties go to the lower id, and a logit of -inf is never chosen. A row that holds
        NaN or +inf gives an empty list.
        """


class MappingOps(Ops):
    """A back end that can multiply by a packed matrix wherever it lies, such as in a mapped file."""

    layout: str
    """Differs between any two back ends that might pack a matrix differently."""
    threads: int

    @abstractmethod
    def export(self, matrix: Linear) -> tuple[str, list[NDArray[np.uint8]]]:
        """A description of what `pack` gave, and its memory. Only `adopt` can make sense of either."""

    @abstractmethod
    def adopt(self, description: str, memory: Sequence[NDArray[np.uint8]]) -> Linear:
        """The matrix that a back end of the same `layout` exported. Each array must begin at a multiple of 64 bytes."""
