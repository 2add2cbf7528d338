"""Normalizes and rotates heads on their way to attention or into the cache, in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.types import LONG_TEXT
from forerun.paging.layout import PAGE_SLOTS

_SLOTS = tl.constexpr(PAGE_SLOTS)
_LONG_TEXT = tl.constexpr(LONG_TEXT)
_ELEMENTS = 512  # for one program


class Heads(NamedTuple):
    """A value [rows, count * head_dim], and what is still to be done to each head. Kernels take it as one argument."""

    source: Tensor
    row_stride: int
    heads: int
    eps: float | None = None
    """Of the RMS norm, if there is one."""
    weight: Tensor | None = None
    frequencies: Tensor | None = None
    """[2, pairs]: for a short text and for a long one."""
    pairs: int = 0
    gain: float = 1.0

    @classmethod
    def of(cls, x: Tensor, head_dim: int) -> "Heads":
        return cls(x, x.stride(0), x.shape[1] // head_dim)


@triton.jit
def _write_heads(
    given: Heads,
    out: tl.tensor,
    places: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """With `places`, `out` is one layer of the cache. Otherwise it has the shape of the source."""
    vector = tile.to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row, head, element = vector // given.heads, vector % given.heads, tl.arange(0, BLOCK)[None, :]
    live, inside = row < rows, element < DIM
    source = given.source + row * given.row_stride + head * DIM
    x = tl.load(source + element, live & inside, other=0.0)
    if given.eps is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + given.eps)
        x *= scale
    if given.weight is not None:
        x *= tl.load(given.weight + element, inside, other=0.0)
    if given.frequencies is not None:
        lower, turns = element < given.pairs, element < 2 * given.pairs
        opposite = tl.where(lower, element + given.pairs, element - given.pairs)
        partner = tl.load(source + opposite, live & turns, other=0.0)
        if given.eps is not None:
            partner *= scale
        if given.weight is not None:
            partner *= tl.load(given.weight + opposite, turns, other=0.0)
        position = tl.load(positions + row, live, other=0)
        is_long, pair = position >= _LONG_TEXT, given.frequencies + tl.minimum(element, opposite)
        frequency = tl.where(is_long, tl.load(pair + given.pairs, turns, other=0.0), tl.load(pair, turns, other=0.0))
        angle = (position & (_LONG_TEXT - 1)).to(tl.float32) * frequency
        turned = x * (tl.cos(angle) * given.gain) + tl.where(lower, -partner, partner) * (tl.sin(angle) * given.gain)
        x = tl.where(turns, turned, x)
    if places is not None:
        vector = tl.load(places + row, live, other=0) + head * _SLOTS
    tl.store(out + vector * DIM + element, x.to(out.dtype.element_ty), live & inside)


@triton.jit(do_not_specialize=["positions", "rows"])
def _rotate(
    given: Heads,
    out: tl.tensor,
    positions: tl.tensor,
    rows: tl.int32,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    _write_heads(given, out, None, positions, rows, tl.program_id(0), DIM, BLOCK, VECTORS)


@triton.jit(do_not_specialize=["positions", "places", "rows", "tiles"])
def _store(
    keys: Heads,
    values: Heads,
    queries: Heads,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """The keys and the values take `tiles` programs each, and the queries the rest."""
    tile = tl.program_id(0)
    if tile < tiles:
        _write_heads(keys, cached_keys, places, positions, rows, tile, DIM, BLOCK, VECTORS)
    elif tile < 2 * tiles:
        _write_heads(values, cached_values, places, positions, rows, tile - tiles, DIM, BLOCK, VECTORS)
    elif out is not None:
        _write_heads(queries, out, None, positions, rows, tile - 2 * tiles, DIM, BLOCK, VECTORS)


def rotate(heads: Heads, positions: Tensor, dtype: torch.dtype) -> Tensor:
    out = heads.source.new_empty(heads.source.shape, dtype=dtype)
    _rotate[(_tiles(heads),)](heads, out, positions, len(out), *_sizes(heads), enable_fp_fusion=False)
    return out


def store(
    keys: Heads, values: Heads, queries: Heads | None, cached: tuple[Tensor, Tensor], positions: Tensor, places: Tensor
) -> Tensor | None:
    """Put each row's keys and values in its place of one layer. Returns the queries, in the cache's type."""
    out = queries and cached[0].new_empty(queries.source.shape)
    tiles = _tiles(keys)
    _store[(2 * tiles + (_tiles(queries) if queries else 0),)](
        *(keys, values, queries, *cached, out, positions, places, len(places), tiles, *_sizes(keys)),
        enable_fp_fusion=False,
    )
    return out


def _sizes(heads: Heads) -> tuple[int, int, int]:
    """A head's width, that padded, and how many heads one program takes."""
    dim = heads.source.shape[1] // heads.heads
    block = triton.next_power_of_2(dim)
    return dim, block, max(_ELEMENTS // block, 1)


def _tiles(heads: Heads) -> int:
    return triton.cdiv(len(heads.source) * heads.heads, _sizes(heads)[2])
