"""Moves slots within the cache, which is [layers, pages, kv_heads, PAGE_SLOTS, head_dim]."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl

from forerun.ops.transfer import upload
from forerun.ops.types import Pages
from forerun.paging.layout import PAGE_SLOTS

_SLOTS = tl.constexpr(PAGE_SLOTS)
_MOVES = tl.constexpr(16)  # at once


@triton.jit(do_not_specialize=["places", "count", "layer_size"])
def _move(
    keys: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    count: tl.int32,
    layer_size: tl.int64,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`places` holds the sources, then the destinations. One program makes all the moves of one head of one layer."""
    first = tl.program_id(0).to(tl.int64) * layer_size + tl.program_id(1) * _SLOTS
    element = tl.arange(0, BLOCK)[None, :]
    for start in range(0, count, _MOVES):
        move = start + tl.arange(0, _MOVES)[:, None]
        mask = (move < count) & (element < DIM)
        source = (first + tl.load(places + move, move < count, other=0)) * DIM + element
        destination = (first + tl.load(places + count + move, move < count, other=0)) * DIM + element
        key, value = tl.load(keys + source, mask), tl.load(values + source, mask)
        tl.debug_barrier()  # one thread's destination may be another's source
        tl.store(keys + destination, key, mask)
        tl.store(values + destination, value, mask)


def move(pages: Pages, sources: Sequence[int], destinations: Sequence[int]) -> None:
    layers, count, kv_heads, _, dim = pages.keys.shape
    page, offset = np.divmod(np.array([sources, destinations], np.int64), PAGE_SLOTS)
    places = upload(page * kv_heads * PAGE_SLOTS + offset, pages.keys.device)
    _move[layers, kv_heads](
        pages.keys, pages.values, places, len(sources), count * kv_heads * PAGE_SLOTS, dim, triton.next_power_of_2(dim)
    )
