"""Hands a program to the core, which then runs any stretch of it without coming back to Python."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.ops import operations as op
from forerun.ops.base import Frame
from forerun.ops.cpu import _core
from forerun.ops.cpu.storage import packed, pages_view, states_view
from forerun.ops.parameters import Matrix, Parameters, Vector
from forerun.ops.program import Program
from forerun.ops.state import KeyValues, State
from forerun.ops.torch_threads import set_own_torch_threads
from forerun.ops.types import Batch, LinearStack

_LINE_FLOATS = 16  # each buffer begins on a line of the cache
_PAGED = op.Store, op.Attend, op.Select
_ABSENT = np.empty(0, np.float32)


class CoreProgram:
    def __init__(self, core: _core.Core, program: Program, parameters: Parameters) -> None:
        self.core = core
        program = _with_products_together(program)
        self.places, self.row_floats = _place_buffers(program)
        self.paged = list(dict.fromkeys(each.kind for each in program.operations if isinstance(each, _PAGED)))
        self.recurrent = [kind for kind in program.state if not isinstance(kind, KeyValues)]
        self.steps = _core.Program(core, self.row_floats)
        self._parameters = parameters
        for operation in program.operations:
            self._add(operation)
        core.place(self.steps)

    def __call__(self, rows: int, batch: Batch | None, state: State) -> Frame:
        return _CoreFrame(self, rows, batch, state)

    def _add(self, operation: op.Operation) -> None:
        steps, at, floats, matrices = self.steps, self._operand, self._floats, self._parameters.matrices
        match operation:
            case op.ConvolveBlocks() | op.EmbedNgrams() | op.SumRanks() | op.Tap():
                steps.skip()
            case op.Embed(out, table, index, first):
                steps.embed(at(out), packed(matrices[table]), index == "positions", first, table.parts[0].shape[0])
            case op.Normalize(out, x, norm, size, mean_square):
                weight = floats(norm.weight) if norm.weight else np.ones(size, np.float32)
                steps.normalize(at(out), at(x), at(mean_square), (weight, floats(norm.bias), norm.eps))
            case op.Dot(out, left, right, scale):
                steps.dot(at(out), at(left), at(right), scale)
            case op.Join(out, parts):
                steps.join(at(out), [at(part) for part in parts])
            case op.MatMul(out, x, matrix, given, residual):
                fused = (floats(given.weight), floats(given.bias), given.eps) if given else (_ABSENT, _ABSENT, 0.0)
                steps.product(at(out), at(x), at(residual), packed(matrices[matrix]), fused)
            case op.RoPE(out, x, head_dim, rotary, shift):
                short, long = (np.array(each, np.float32) for each in (rotary.frequencies, rotary.long_frequencies))
                steps.rotate(at(out), at(x), head_dim, short, rotary.gain, long, shift)
            case op.PositionGain(out, beta, period):
                steps.position_gain(at(out), beta, period)
            case op.Store(keys, values, kind, layer):
                steps.store(at(keys), at(values), self.paged.index(kind), layer, kind.window is not None)
            case op.Attend(out, queries, kind, layer, scale, sinks, last, selection, group):
                cache, limits = (self.paged.index(kind), layer, kind.window or 0), (last or 0, at(selection), group)
                steps.attend(at(out), at(queries), *cache, scale, floats(sinks), *limits)
            case op.Select(out, queries, kind, layer, group):
                steps.select(at(out), at(queries), self.paged.index(kind), layer, group)
            case op.Route(out, logits, _, renormalize, scales):
                steps.route(at(out), at(logits), renormalize, floats(scales))
            case op.SigmoidRoute(out, logits, _, renormalize, shifts, eps):
                steps.sigmoid_route(at(out), at(logits), renormalize, floats(shifts), eps)
            case op.Experts(out, x, routing, up, down, residual):
                steps.experts(at(out), at(x), at(routing), at(residual), self._experts(up), self._experts(down))
            case op.Convolve(out, x, convolution, layer, taps, bias):
                by_place = floats(taps).reshape(convolution.channels, -1).T.ravel()
                steps.convolve(at(out), at(x), self.recurrent.index(convolution), layer, by_place, floats(bias))
            case op.GatedDeltaRule(out, q, k, v, beta, step, recurrence, layer, log_rate, step_bias):
                operands = at(out), at(q), at(k), at(v), at(beta), at(step)
                storage = self.recurrent.index(recurrence)
                steps.recur(*operands, storage, layer, recurrence.key_dim, floats(log_rate), floats(step_bias))
            case op.SelectiveScan(out, q, k, v, step, recurrence, layer, log_rate, step_bias, skip):
                place, of_heads = (self.recurrent.index(recurrence), layer), map(floats, (log_rate, step_bias, skip))
                steps.selective_scan(at(out), at(q), at(k), at(v), at(step), *place, recurrence.key_dim, *of_heads)
            case op.Map(out, x, function, scale, factors):
                each = np.broadcast_to(floats(factors), x.width).copy() if factors else _ABSENT
                steps.map(at(out), at(x), _core.Function[function], scale, each)
            case op.Combine(out, left, right, operator):
                steps.combine(at(out), at(left), at(right), operator == "multiply")

    def _operand(self, value: op.Columns | None) -> tuple[int, int, int, int]:
        return (0, 0, 0, 0) if value is None else (*self.places[value.buffer], value.start, value.width)

    def _floats(self, vector: Vector | None) -> NDArray[np.float32]:
        return _ABSENT if vector is None else self._parameters.vectors[vector].numpy().ravel()

    def _experts(self, matrix: Matrix) -> list[_core.Weights]:
        stack = self._parameters.matrices[matrix]
        assert isinstance(stack, LinearStack)
        return [packed(expert) for expert in stack.experts]


class _CoreFrame(Frame):
    def __init__(self, program: CoreProgram, rows: int, batch: Batch | None, state: State) -> None:
        set_own_torch_threads(1)  # PyTorch's other threads would spin on the core's cores after each of its ops
        self._program = program
        self._rows = rows
        self._buffers = torch.from_numpy(_new_floats(rows * program.row_floats))
        self._arguments = (
            self._buffers.numpy(),
            None if batch is None else tuple(batch.arrays()),
            [pages_view(state.pages[kind]) for kind in program.paged],
            [states_view(state.recurrent[kind]) for kind in program.recurrent],
        )

    def run(self, first: int, end: int) -> None:
        self._program.core.run(self._program.steps, first, end, self._rows, *self._arguments)

    def read(self, value: op.Columns) -> Tensor:
        offset, stride = self._program.places[value.buffer]
        return self._buffers.as_strided((self._rows, value.width), (stride, 1), offset * self._rows + value.start)

    def write(self, value: op.Columns, tensor: Tensor) -> None:
        self.read(value).copy_(tensor)


def _new_floats(count: int) -> NDArray[np.float32]:
    """Unlike PyTorch, NumPy asks for huge pages, which spares a prompt's buffers thousands of page faults."""
    floats = np.empty(count + _LINE_FLOATS, np.float32)
    first = -floats.ctypes.data // floats.itemsize % _LINE_FLOATS
    return floats[first : first + count]


def _with_products_together(program: Program) -> Program:
    """Moves each product up to the last one of the same input, since the core runs such neighbours as one job.

    A router alone has too few panels for many threads. What `Replay` runs itself keeps its place.
    """
    operations: list[op.Operation] = []
    last_products: dict[op.Columns, op.Operation] = {}
    for operation in program.operations:
        place = len(operations)
        if not isinstance(operation, op.Kernel):
            last_products.clear()
        elif isinstance(operation, op.MatMul) and not operation.residual:
            while operation.x in last_products and operations[place - 1] is not last_products[operation.x]:
                place -= 1
            last_products[operation.x] = operation
        operations.insert(place, operation)
    return replace(program, operations=tuple(operations))


def _place_buffers(program: Program) -> tuple[dict[int, tuple[int, int]], int]:
    """Each buffer's offset and width, in floats for each row, and the floats of them all.

    A buffer takes the place of the last one of its width that is no longer needed, which is still in the cache.
    """
    places: dict[int, tuple[int, int]] = {}
    free: defaultdict[int, list[int]] = defaultdict(list)
    end = 0
    made = [*program.inputs, *map(op.result, program.operations)]
    for value, dead in zip(made, [*([] for _ in program.inputs), *program.last_uses], strict=True):
        if value is not None:
            if not free[value.width]:
                free[value.width].append(end)
                end += -(-value.width // _LINE_FLOATS) * _LINE_FLOATS
            places[value.buffer] = free[value.width].pop(), value.width
        for offset, width in map(places.__getitem__, dead):
            free[width].append(offset)
    return places, end
