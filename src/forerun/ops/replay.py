"""Runs a program on a back end, and comes back to Python only for the operations that no back end has."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.ops.base import AddUp, Frame, Ops, Pass, Results
from forerun.ops.block_convolution import convolve_blocks
from forerun.ops.ngrams import NgramEmbedder
from forerun.ops.operations import ConvolveBlocks, SumRanks
from forerun.ops.parameters import Parameters
from forerun.ops.program import Program
from forerun.ops.state import NO_STATE, State
from forerun.ops.types import Batch

_FEWEST_CAPTURED = 6  # operations: fewer are launched as quickly as a graph's inputs are filled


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
    """A program with its weights. Where the back end has graphs, it uses them unasked."""

    def __init__(self, ops: Ops, program: Program, parameters: Parameters, add_up: AddUp | None = None) -> None:
        self._ops = ops
        self._program = program
        self._begin = ops.bind(program, parameters)
        self._add_up = add_up
        self._embedders = [NgramEmbedder(ops, each, parameters.ngrams[each.table]) for each in program.ngram_embeddings]
        self._inputs = [*(each.out for each in program.ngram_embeddings), *program.inputs]
        self._vectors = parameters.vectors
        self._own = {at: op for at, op in enumerate(program.operations) if isinstance(op, ConvolveBlocks | SumRanks)}

    def run(
        self,
        inputs: Sequence[Tensor] = (),
        batch: Batch | None = None,
        state: State = NO_STATE,
        taps: Taps | None = None,
    ) -> Replayed:
        program, graphs, layers = self._program, self._ops.graphs, tuple(taps.layers if taps else ())
        inputs = [*self._embed_ngrams(batch, state), *inputs]
        if graphs and len(program.operations) >= _FEWEST_CAPTURED:
            floats = program.output.width + sum(program.taps[count][1].width for count in layers)
            work = Pass(partial(self._launch, layers, None), layers, 4 * floats, self._add_up)
            output, *hidden = graphs.run(self, work, inputs, batch, state)
            hidden = [each[taps.rows] for each in hidden] if taps else []
        else:
            output, *hidden = self._launch(layers, taps.rows if taps else None, inputs, batch, state)
        return Replayed(output, torch.stack(hidden, dim=1) if hidden else None)

    def run_layers(self, x: Tensor | None, batch: Batch, state: State, layers: range) -> Tensor:
        """The hidden state after these layers, given the one before them. Without it they must be the first."""
        inputs, graphs = self._embed_ngrams(batch, state) + ([] if x is None else [x]), self._ops.graphs
        if not (graphs and layers):
            return self._launch_layers(layers, inputs, batch, state)[0]
        floats = self._program.taps[layers.stop][1].width
        work = Pass(partial(self._launch_layers, layers), (layers, x is None), 4 * floats, self._add_up)
        return graphs.run(self, work, inputs, batch, state)[0]

    def _embed_ngrams(self, batch: Batch | None, state: State) -> list[Tensor]:
        """They come from the host, which no graph can wait for, so they are made first and given to the pass."""
        return [] if batch is None else [embed(batch, state) for embed in self._embedders]

    def _launch(
        self, taps: Sequence[int], rows: Tensor | None, inputs: Sequence[Tensor], batch: Batch | None, state: State
    ) -> Results:
        """The output, then the hidden states at each tap: of `rows`, or of all rows."""
        program = self._program
        frame = self._begin(len(inputs[0]) if batch is None else batch.rows, batch, state)
        for value, tensor in zip(self._inputs, inputs, strict=True):
            frame.write(value, tensor)
        hidden, done = [], 0
        for layers in taps:
            place, value = program.taps[layers]
            self._run(frame, done, place)
            hidden.append(frame.read(value).clone() if rows is None else frame.read(value)[rows])
            done = place
        self._run(frame, done, len(program.operations))
        return [frame.read(program.output), *hidden]

    def _launch_layers(self, layers: range, inputs: Sequence[Tensor], batch: Batch | None, state: State) -> Results:
        assert batch is not None
        frame, taps = self._begin(batch.rows, batch, state), self._program.taps
        (first, before), (end, after) = taps[layers.start], taps[layers.stop]
        for value, tensor in zip(self._inputs[: len(self._embedders)], inputs, strict=False):
            frame.write(value, tensor)
        self._run(frame, 0, taps[0][0])  # a layer may read more of the embeddings than its input
        for x in inputs[len(self._embedders) :]:
            frame.write(before, x)
        self._run(frame, first, end)
        return [frame.read(after)]

    def _run(self, frame: Frame, first: int, end: int) -> None:
        for place, operation in self._own.items():
            if first <= place < end:
                frame.run(first, place)
                frame.write(operation.out, self._compute(frame, operation))
                first = place
        frame.run(first, end)

    def _compute(self, frame: Frame, operation: ConvolveBlocks | SumRanks) -> Tensor:
        x = frame.read(operation.x)
        if isinstance(operation, ConvolveBlocks):
            return convolve_blocks(x, self._vectors[operation.base], frame.read(operation.dynamic), operation.size)
        assert self._add_up, "a rank's program runs only in its group"
        part = x.contiguous()
        total = torch.zeros_like(part)
        if operation.residual:
            total.copy_(frame.read(operation.residual))
        self._add_up(part, total)
        return total
