"""Writes to the cache, which is [layers, pages, kv_heads, PAGE_SLOTS, head_dim]."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.transfer import upload
from forerun.ops.types import Attention, Pages
from forerun.step import PAGE_SLOTS

_SLOTS = tl.constexpr(PAGE_SLOTS)
_MOVES = tl.constexpr(16)  # at once
_ELEMENTS = 512  # that one program rotates


@triton.jit(do_not_specialize=["positions", "own", "rows", "heads", "kv_heads"])
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    own: tl.tensor,
    frequencies: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    rows: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    gain: tl.float32,
    query_eps: tl.float32,
    key_eps: tl.float32,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """`qkv` is a list of vectors: for each row its queries, then its keys, then its values."""
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row, head = vector // (heads + 2 * kv_heads), vector % (heads + 2 * kv_heads)
    is_query, is_value = head < heads, head >= heads + kv_heads
    is_key = ~(is_query | is_value)
    element = tl.arange(0, BLOCK)[None, :]
    inside = element < DIM
    mask = (row < rows) & inside
    opposite = (element + DIM // 2) % DIM
    x = tl.load(qkv + vector * DIM + element, mask, other=0.0)
    partner = tl.load(qkv + vector * DIM + opposite, mask, other=0.0)

    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + query_eps)
        x = tl.where(is_query, x * scale * tl.load(query_norm + element, inside, other=0.0), x)
        partner = tl.where(is_query, partner * scale * tl.load(query_norm + opposite), partner)
    if key_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + key_eps)
        x = tl.where(is_key, x * scale * tl.load(key_norm + element, inside, other=0.0), x)
        partner = tl.where(is_key, partner * scale * tl.load(key_norm + opposite), partner)
    if frequencies is not None:
        angle = tl.load(positions + row, row < rows, other=0).to(tl.float32) * tl.load(
            frequencies + element % (DIM // 2)
        )
        turned = tl.where(element < DIM // 2, -partner, partner)
        x = tl.where(is_value, x, x * (tl.cos(angle) * gain) + turned * (tl.sin(angle) * gain))

    x = x.to(keys.dtype.element_ty)
    place = tl.load(own + row, row < rows, other=0) + (head - heads) * _SLOTS
    tl.store(queries + (row * heads + head) * DIM + element, x, mask & is_query)
    tl.store(keys + place * DIM + element, x, mask & is_key)
    tl.store(values + (place - kv_heads * _SLOTS) * DIM + element, x, mask & is_value)


def rotate_and_store(
    qkv: Tensor, attention: Attention, keys: Tensor, values: Tensor, positions: Tensor, own: Tensor
) -> Tensor:
    """Put each row's key and value in its `own` place of one layer. Returns the queries, in the cache's type."""
    rows, dim, rotary = len(qkv), attention.head_dim, attention.rotary
    query_norm, key_norm = attention.query_norm, attention.key_norm
    block = triton.next_power_of_2(dim)
    vectors = max(_ELEMENTS // block, 1)
    queries = keys.new_empty(rows, attention.heads, dim)
    _rotate_and_store[(triton.cdiv(qkv.numel() // dim, vectors),)](
        *(qkv, queries, keys, values, positions, own),
        *(rotary and rotary.frequencies, query_norm and query_norm.weight, key_norm and key_norm.weight),
        *(rows, attention.heads, attention.kv_heads),
        *(rotary.gain if rotary else 1.0, query_norm.eps if query_norm else 0.0, key_norm.eps if key_norm else 0.0),
        *(dim, block, vectors),
        enable_fp_fusion=False,
    )
    return queries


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
