"""`Ops` on the Triton kernels."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial

import torch
from torch import Tensor

from forerun.ops.base import Ops, Stack
from forerun.ops.blocks import MatrixPart, widened
from forerun.ops.cuda.attention import attend, tile_rows
from forerun.ops.cuda.cache import move, rotate_and_store
from forerun.ops.cuda.choose import best_choices, read_choices
from forerun.ops.cuda.matrix import Matrix, pack
from forerun.ops.cuda.multiply import multiply
from forerun.ops.cuda.norm import normalize
from forerun.ops.cuda.reach import Reach, find_reach
from forerun.ops.types import Activation, Attention, Batch, Block, Draw, Linear, Norm, Pages, Storage
from forerun.step import PAGE_SLOTS


class CudaOps(Ops):
    """It keeps no buffers, so threads and graphs can share it. Only `choose` waits for the device."""

    name = "cuda"

    def __init__(self, device: str | torch.device = "cuda:0") -> None:
        self.device = torch.device(device)

    def pack(
        self, parts: Sequence[MatrixPart], storage: Storage, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        return pack(widened(parts, torch.float32), storage, bias, activation, self.device)

    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        return _matrix(table).rows(tokens)

    def linear(self, x: Tensor, weights: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        with self._current():
            if add_to is None:
                return _linear(x, weights, norm)
            if not add_to.is_contiguous():
                return add_to.add_(_linear(x, weights, norm))
            matrix = _matrix(weights)
            return multiply(normalize(x, norm, matrix.operand), matrix, add_to, add=True)

    def new_pages(self, layers: int, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Pages:
        keys = torch.empty(layers, pages, kv_heads, PAGE_SLOTS, head_dim, dtype=dtype, device=self.device)
        return Pages(keys, torch.empty_like(keys))

    def attend(self, qkv: Tensor, attention: Attention, pages: Pages, layer: int, batch: Batch) -> Tensor:
        with self._current():
            reach = find_reach(batch, attention.kv_heads, tile_rows(attention))
            return _attend(normalize(qkv, None, torch.float32), attention, pages, layer, batch, reach, torch.float32)

    def move(self, pages: Pages, sources: Sequence[int], destinations: Sequence[int]) -> None:
        if sources:
            with self._current():
                move(pages, sources, destinations)

    def choose(self, logits: Tensor, draws: Sequence[Draw], count: int = 1) -> list[list[tuple[int, float]]]:
        if not draws:
            return []
        with self._current():
            return read_choices(best_choices(logits, draws, count))

    def stack(self, blocks: Sequence[Block]) -> Stack:
        """Finds the keys once for all layers, and has each kernel round its result as the next product needs it."""

        def run(x: Tensor, pages: Pages, batch: Batch, layers: range) -> None:
            reach_of = cache(partial(find_reach, batch))
            with self._current():
                for layer in layers:
                    block = blocks[layer]
                    reach = reach_of(block.attention.kv_heads, tile_rows(block.attention))
                    qkv = _linear(x, block.qkv, block.attention_norm)
                    attended = _attend(qkv, block.attention, pages, layer, batch, reach, _matrix(block.out).operand)
                    self.linear(attended, block.out, add_to=x)
                    self.linear(_linear(x, block.up, block.mlp_norm, _matrix(block.down).operand), block.down, add_to=x)

        return run

    def _current(self) -> AbstractContextManager[object]:
        """Triton launches on the calling thread's current GPU, wherever its arguments are."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


def _matrix(weights: Linear) -> Matrix:
    assert isinstance(weights, Matrix)
    return weights


def _linear(x: Tensor, weights: Linear, norm: Norm | None, dtype: torch.dtype = torch.float32) -> Tensor:
    matrix = _matrix(weights)
    return multiply(normalize(x, norm, matrix.operand), matrix, x.new_empty((len(x), matrix.outputs), dtype=dtype))


def _attend(
    qkv: Tensor, attention: Attention, pages: Pages, layer: int, batch: Batch, reach: Reach, dtype: torch.dtype
) -> Tensor:
    keys, values = pages.keys[layer], pages.values[layer]
    queries = rotate_and_store(qkv, attention, keys, values, batch.positions, reach.own)
    return attend(queries, attention, keys, values, batch, reach, dtype)
