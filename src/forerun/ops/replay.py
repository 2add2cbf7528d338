"""Runs a program on a back end, and comes back to Python only for a sum across ranks or a tap that was asked for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.ops.base import Frame, Ops
from forerun.ops.operations import SumRanks
from forerun.ops.parameters import Parameters
from forerun.ops.program import Program
from forerun.ops.state import NO_STATE, State
from forerun.ops.types import Batch

AddUp = Callable[[Tensor, Tensor], None]
"""Adds every rank's first tensor to the second, in rank order."""


class Taps(NamedTuple):
    """Which hidden states a pass gives back."""

    layers: Sequence[int]
    """After how many layers each is read, in ascending order. 0 is the embeddings."""
    rows: Tensor


class Replayed(NamedTuple):
    output: Tensor
    hidden: Tensor | None
    """[rows, taps, width], if any were asked for."""


class Replay:
    def __init__(self, ops: Ops, program: Program, parameters: Parameters, add_up: AddUp | None = None) -> None:
        self._program = program
        self._begin = ops.bind(program, parameters)
        self._add_up = add_up
        self._sums = [place for place, operation in enumerate(program.operations) if isinstance(operation, SumRanks)]

    def run(
        self,
        inputs: Sequence[Tensor] = (),
        batch: Batch | None = None,
        state: State = NO_STATE,
        taps: Taps | None = None,
    ) -> Replayed:
        program = self._program
        frame = self._begin(len(inputs[0]) if batch is None else batch.rows, batch, state)
        for value, tensor in zip(program.inputs, inputs, strict=True):
            frame.write(value, tensor)
        hidden, done = [], 0
        for layers in taps.layers if taps else ():
            assert taps is not None
            place, value = program.taps[layers]
            self._run(frame, done, place)
            hidden.append(frame.read(value)[taps.rows])
            done = place
        self._run(frame, done, len(program.operations))
        return Replayed(frame.read(program.output), torch.stack(hidden, dim=1) if hidden else None)

    def run_layers(self, x: Tensor | None, batch: Batch, state: State, layers: range) -> Tensor:
        """The hidden state after these layers, given the one before them. Without it they must be the first."""
        frame, taps = self._begin(batch.rows, batch, state), self._program.taps
        (first, before), (end, after) = taps[layers.start], taps[layers.stop]
        self._run(frame, 0, taps[0][0])  # a layer may read more of the embeddings than `x`
        if x is not None:
            frame.write(before, x)
        self._run(frame, first, end)
        return frame.read(after)

    def _run(self, frame: Frame, first: int, end: int) -> None:
        for place in self._sums:
            if first <= place < end:
                frame.run(first, place)
                operation, first = self._program.operations[place], place
                assert isinstance(operation, SumRanks) and self._add_up, "a rank's program runs only in its group"
                part = frame.read(operation.x).contiguous()
                total = torch.zeros_like(part)
                if operation.residual:
                    total.copy_(frame.read(operation.residual))
                self._add_up(part, total)
                frame.write(operation.out, total)
        frame.run(first, end)
