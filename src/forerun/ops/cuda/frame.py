"""Replays a program by launching each operation's kernels."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from forerun.ops import operations as op
from forerun.ops.cuda.attention import attend, tile_rows
from forerun.ops.cuda.convolve import convolve
from forerun.ops.cuda.elementwise import elementwise, rounded
from forerun.ops.cuda.experts import mix_experts, route
from forerun.ops.cuda.fusion import Fusion
from forerun.ops.cuda.heads import Heads, rotate, store
from forerun.ops.cuda.matrix import Matrix, as_matrix
from forerun.ops.cuda.multiply import multiply
from forerun.ops.cuda.norm import dot, normalize
from forerun.ops.cuda.reach import Reach, Tiles, find_reach, find_tiles
from forerun.ops.cuda.recur import recur
from forerun.ops.cuda.selection import select, selected_reach
from forerun.ops.operations import Columns
from forerun.ops.parameters import Matrix as MatrixName
from forerun.ops.parameters import Parameters
from forerun.ops.program import Program
from forerun.ops.state import KeyValues, State
from forerun.ops.tensor_frame import TensorFrame
from forerun.ops.types import Batch


class CudaFrame(TensorFrame):
    """Of the values between two operations, only those that a tap or a sum across ranks names can be read."""

    def __init__(
        self,
        program: Program,
        parameters: Parameters,
        fusion: Fusion,
        frequencies: Mapping[op.Rotary, Tensor],
        device: torch.device,
        batch: Batch | None,
        state: State,
    ) -> None:
        super().__init__(program, parameters, batch, state)
        self._fusion = fusion
        self._frequencies = frequencies
        self._device = device
        self._deferred: dict[Columns, Heads] = {}
        self._queries: dict[Columns, Tensor] = {}
        self._reaches: dict[KeyValues, Reach] = {}
        self._tiles: dict[int, Tiles] = {}

    def run(self, first: int, end: int) -> None:
        with current(self._device):
            super().run(first, end)

    def write(self, value: Columns, tensor: Tensor) -> None:
        super().write(value, aligned(tensor))

    def compute(self, operation: op.Kernel) -> Tensor | None:
        read, vectors, optional = self.read, self.parameters.vectors, self.parameters.optional
        if isinstance(operation, op.Store):
            self._store(operation)
            return None
        dtype = self._fusion.dtypes.get(operation.out, torch.float32)
        match operation:
            case op.Embed(table=table, index=index, first=first):
                rows = getattr(self.batch, index) - first
                own = rows.clamp(0, table.rows - 1)
                return torch.where((own == rows)[:, None], self._matrix(table).rows(own), 0)
            case op.Normalize(out=out, x=x, norm=norm, size=size) if out in self._fusion.deferred:
                self._deferred[out] = Heads.of(read(x), size)._replace(eps=norm.eps, weight=optional(norm.weight))
                return None
            case op.Normalize(x=x, norm=norm, size=size, mean_square=mean_square):
                return self._normalize(read(x), norm, size, dtype, self._optional(mean_square))
            case op.Dot(first=left, second=right, scale=scale):
                return dot(read(left), read(right), scale)
            case op.Join(parts=parts):
                return torch.cat([read(part) for part in parts], dim=1)
            case op.MatMul(x=x, norm=norm, residual=residual):
                matrix = self._matrix(operation.matrix)
                operand = self._normalize(read(x), norm, x.width, matrix.operand) if norm else read(x)
                return multiply(rounded(operand, matrix.operand), matrix, self._optional(residual), dtype)
            case op.RoPE():
                return self._rotate(operation)
            case op.PositionGain():
                return self.position_gain(operation)
            case op.Attend():
                return self._attend(operation, dtype)
            case op.Select(queries=queries, kind=kind):
                keys, _ = self._cached(operation)
                return select(operation, read(queries).to(keys.dtype), keys, self._reach(kind))
            case op.Route(logits=logits, count=count, renormalize=renormalize, scales=scales):
                return route(read(logits), count, renormalize, optional(scales))
            case op.SigmoidRoute(logits=logits, count=count, renormalize=renormalize, bias=bias, eps=eps):
                return route(read(logits), count, renormalize, None, optional(bias), eps)
            case op.Experts(x=x, routing=routing, residual=residual):
                up, down = self._matrix(operation.up), self._matrix(operation.down)
                operand = rounded(read(x), up.operand)
                return mix_experts(operand, read(routing), up, down, self._optional(residual), dtype)
            case op.Convolve(x=x, weight=weight, bias=bias):
                states = self.state.recurrent[operation.kind]
                return convolve(operation, read(x), vectors[weight], optional(bias), states, self.batch)
            case op.GatedDeltaRule() | op.SelectiveScan():
                inputs, states = [read(value) for value in op.operands(operation)], self.state.recurrent[operation.kind]
                return recur(operation, inputs, vectors, states, self.batch)
            case op.Map(x=x, function=function, scale=scale, weight=factors):
                return elementwise(read(x), dtype, function, scale, second=optional(factors))
            case op.Combine(operator=operator):
                return elementwise(read(operation.first), dtype, operator=operator, second=read(operation.second))

    def _normalize(
        self, x: Tensor, norm: op.Norm, size: int, dtype: torch.dtype, mean_square: Tensor | None = None
    ) -> Tensor:
        optional = self.parameters.optional
        return normalize(x, size, optional(norm.weight), optional(norm.bias), norm.eps, mean_square, dtype)

    def _rotate(self, operation: op.RoPE) -> Tensor | None:
        frequencies = self._frequencies[operation.rotary]
        heads = self._heads(operation.x, operation.head_dim)
        heads = heads._replace(frequencies=frequencies, pairs=frequencies.shape[1], gain=float(operation.rotary.gain))
        if operation.out not in self._fusion.deferred:
            return rotate(heads, self.batch.positions + operation.shift, torch.float32)
        self._deferred[operation.out] = heads
        return None

    def _store(self, operation: op.Store) -> None:
        kind, value = operation.kind, self._fusion.queries.get(operation)
        keys, values = self._heads(operation.keys, kind.head_dim), self._heads(operation.values, kind.head_dim)
        heads = value and self._heads(value, kind.head_dim)
        queries = store(keys, values, heads, self._cached(operation), self.batch.positions, self._reach(kind).own)
        if value and queries is not None:
            self._queries[value] = queries

    def _attend(self, operation: op.Attend, dtype: torch.dtype) -> Tensor:
        (keys, values), reach = self._cached(operation), self._reach(operation.kind)
        queries = self._queries.pop(operation.queries, None)
        if queries is None:
            queries = rotate(self._heads(operation.queries, operation.kind.head_dim), self.batch.positions, keys.dtype)
        together = tile_rows(operation, keys.dtype)
        if together not in self._tiles:
            self._tiles[together] = find_tiles(self.batch, reach.sequences, together)
        if operation.selection:
            reach = selected_reach(operation, self.read(operation.selection), reach)
        sinks = self.parameters.optional(operation.sinks)
        return attend(operation, queries, sinks, keys, values, self.batch, reach, self._tiles[together], dtype)

    def _heads(self, value: Columns, head_dim: int) -> Heads:
        return self._deferred.pop(value, None) or Heads.of(self.read(value), head_dim)

    def _reach(self, kind: KeyValues) -> Reach:
        if kind not in self._reaches:
            self._reaches[kind] = find_reach(self.batch, kind)
        return self._reaches[kind]

    def _cached(self, operation: op.Store | op.Attend | op.Select) -> tuple[Tensor, Tensor]:
        pages = self.state.pages[operation.kind]
        return pages.keys[operation.layer], pages.values[operation.layer]

    def _matrix(self, name: MatrixName) -> Matrix:
        return as_matrix(self.parameters.matrices[name])

    def _optional(self, value: Columns | None) -> Tensor | None:
        return None if value is None else self.read(value)


def current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the calling thread's current GPU, wherever its arguments are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def aligned(x: Tensor) -> Tensor:
    """Triton compiles other code for other strides or an address that 16 does not divide, which may sum otherwise."""
    if x.stride() == (x.shape[1], 1) and x.storage_offset() * x.itemsize % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
