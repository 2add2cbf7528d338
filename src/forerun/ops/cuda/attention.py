"""Paged attention under a tree mask, the same for prefill, decoding and verification. See `reach` for its two parts.

Block i of the far keys belongs to split i % _SPLITS, so a long context fills the GPU from a grid of a fixed size.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.elementwise import narrowed
from forerun.ops.cuda.reach import FAR_BLOCK, MASK_BITS, NEAR_KEYS, Reach, Tiles
from forerun.ops.operations import Attend
from forerun.ops.types import Batch
from forerun.paging.layout import PAGE_SLOTS

_SLOTS = tl.constexpr(PAGE_SLOTS)
_FAR = tl.constexpr(FAR_BLOCK)
_SPLITS = tl.constexpr(16)
_LOWEST = tl.constexpr(-1e30)  # finite, so that a block that a row does not see leaves its sums exactly as they were
_LOG2_E = tl.constexpr(math.log2(math.e))
_QUERIES = 64  # that read far keys together
_NARROW_BYTES = 256  # of a head. Wider ones get smaller tiles, which fit in shared memory and in the registers.
_LEAST_SIDE = 16  # of an operand of the tensor cores
_MOST_LANES = 16
_NO_WINDOW = 2**31 - 1

_SIZES = ["kv_heads", "group", "window", "splits"]


@triton.jit
def _absorb(
    sums: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    seen: tl.tensor,
    scale: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax, in base 2."""
    scores = tl.where(seen, tl.dot(query, tl.trans(key), input_precision="ieee") * scale, -float("inf"))
    higher = tl.maximum(best, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
    sums = tl.dot(weights.to(value.dtype), value, sums * fade[:, None], input_precision="ieee")
    return sums, higher, total * fade + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["positions", "starts", "page_table", "tiles", "table_width", "tile_rows", *_SIZES])
def _attend_far(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    far_sums: tl.tensor,
    far_weights: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    page_table: tl.tensor,
    sequences: tl.tensor,
    boundaries: tl.tensor,
    leaders: tl.tensor,
    tiles: tl.tensor,
    table_width: tl.int32,
    tile_rows: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    window: tl.int32,
    splits: tl.int32,
    scale: tl.float32,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """For each query and split: the weighted sum of the values, the highest score and the sum of the weights.

    A block is read in PARTS of KEYS.
    """
    kv_head, split = tl.program_id(0), tl.program_id(1)
    member, element = tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
    # Nothing is hoisted out of this loop, since the inner one needs all the registers.
    for tile in tl.range(tl.program_id(2), tl.load(tiles).to(tl.int32), tl.num_programs(2), disable_licm=True):
        leader = tl.load(leaders + tile).to(tl.int32)
        sequence = tl.load(sequences + leader)
        row = leader + member // group
        live = row < tl.minimum(leader + tile_rows, tl.load(starts + sequence + 1).to(tl.int32))
        boundary = tl.load(boundaries + row, live, other=0).to(tl.int32)
        end = tl.max(boundary, 0)
        if split * _FAR < end:
            oldest = tl.load(positions + row, live, other=0).to(tl.int32) - window + 1
            earliest = tl.maximum(tl.min(tl.where(live, oldest, end), 0), 0)
            skipped = earliest // _FAR
            first = skipped + (split + _SPLITS - skipped % _SPLITS) % _SPLITS
            head = (row * kv_heads + kv_head) * group + member % group
            mask = live[:, None] & (element < DIM)
            query = tl.load(queries + head.to(tl.int64)[:, None] * DIM + element, mask, other=0.0)
            best = tl.full((QUERIES,), _LOWEST, tl.float32)
            total = tl.full((QUERIES,), 0, tl.float32)
            sums = tl.full((QUERIES, BLOCK), 0, tl.float32)
            for step in range(tl.maximum(end // _FAR - first + _SPLITS - 1, 0) // _SPLITS * PARTS):
                slot = (first + step // PARTS * _SPLITS) * _FAR + step % PARTS * KEYS + tl.arange(0, KEYS)
                page = tl.load(page_table + sequence * table_width + slot // _SLOTS)
                offset = ((page * kv_heads + kv_head) * _SLOTS + slot % _SLOTS)[:, None] * DIM + element
                loaded = (slot >= earliest)[:, None] & (element < DIM)  # a page that has left the window may hold NaN
                key, value = tl.load(keys + offset, loaded, other=0.0), tl.load(values + offset, loaded, other=0.0)
                seen = (slot[None, :] < boundary[:, None]) & (slot[None, :] >= oldest[:, None])
                sums, best, total = _absorb(sums, best, total, query, key, value, seen, scale)
            part = head.to(tl.int64) * splits + split
            tl.store(far_sums + part[:, None] * DIM + element, sums, mask)
            tl.store(far_weights + 2 * part, best, live)
            tl.store(far_weights + 2 * part + 1, total, live)


@triton.jit(do_not_specialize=["positions", *_SIZES])
def _attend_near(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    far_sums: tl.tensor,
    far_weights: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    boundaries: tl.tensor,
    near: tl.tensor,
    kv_heads: tl.int32,
    group: tl.int32,
    window: tl.int32,
    splits: tl.int32,
    scale: tl.float32,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    NEAR: tl.constexpr,
) -> None:
    """One row's queries for one head of keys: attend to the near keys, then fold in the splits in order."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    member, element = tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
    live, inside = member < group, element < DIM
    head = (row * kv_heads + kv_head) * group + member
    mask, vector = live[:, None] & inside, head[:, None] * DIM + element
    query = tl.load(queries + vector, mask, other=0.0)

    boundary = tl.load(boundaries + row)
    best = tl.full((QUERIES,), _LOWEST, tl.float32)
    total = tl.full((QUERIES,), 0, tl.float32)
    sums = tl.full((QUERIES, BLOCK), 0, tl.float32)
    for start in tl.range(0, NEAR, KEYS, num_stages=1):
        index = start + tl.arange(0, KEYS)
        place = tl.load(near + row * NEAR + index)
        seen = (place >= 0) & (index > tl.load(positions + row) - window - boundary)
        # What is not seen is not loaded: it may hold NaN, which a weight of 0 would not hide.
        offset, loaded = (place + kv_head * _SLOTS)[:, None] * DIM + element, seen[:, None] & inside
        key, value = tl.load(keys + offset, loaded, other=0.0), tl.load(values + offset, loaded, other=0.0)
        sums, best, total = _absorb(sums, best, total, query, key, value, seen[None, :], scale)

    for split in tl.range(0, tl.minimum(boundary // _FAR, _SPLITS).to(tl.int32), num_stages=4):
        part = head * splits + split
        far_best = tl.load(far_weights + 2 * part, live, other=0.0)
        higher = tl.maximum(best, far_best)
        fade, far_fade = tl.exp2(best - higher), tl.exp2(far_best - higher)
        far = tl.load(far_sums + part[:, None] * DIM + element, mask, other=0.0)
        sums = sums * fade[:, None] + far * far_fade[:, None]
        total = total * fade + tl.load(far_weights + 2 * part + 1, live, other=0.0) * far_fade
        best = higher
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + kv_head * group + member, live, other=0.0) * _LOG2_E - best)
    tl.store(out + vector, narrowed(sums / total[:, None], out.dtype.element_ty), mask)


def tile_rows(operation: Attend, dtype: torch.dtype) -> int:
    """How many rows of a sequence read their far keys together, in a cache of this type."""
    return max(_far_tile(operation, dtype)[0] // (operation.heads // operation.kind.kv_heads), 1)


def attend(
    operation: Attend,
    queries: Tensor,
    sinks: Tensor | None,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    reach: Reach,
    tiles: Tiles,
    dtype: torch.dtype,
) -> Tensor:
    """[rows, heads * head_dim] in `dtype`, over one layer's keys and values. The queries have the cache's type."""
    rows, heads, kv_heads, dim = len(queries), operation.heads, operation.kind.kv_heads, operation.kind.head_dim
    group, table_width = heads // kv_heads, reach.table.shape[1]
    # The splits that are left out would have no keys.
    splits = min(max(table_width * PAGE_SLOTS - MASK_BITS, 0) // FAR_BLOCK, _SPLITS.value)
    splits = 0 if operation.selection else splits
    far_sums = queries.new_empty((rows, heads, max(splits, 1), dim), dtype=torch.float32)
    far_weights = queries.new_empty((rows, heads, max(splits, 1), 2), dtype=torch.float32)
    out = queries.new_empty((rows, heads * dim), dtype=dtype)
    tensors = (queries, keys, values, far_sums, far_weights)
    window = min(operation.window or _NO_WINDOW, _NO_WINDOW)
    sizes = (kv_heads, group, window, splits, operation.scale * _LOG2_E.value, dim, _side(dim))
    far_queries, far_keys = _far_tile(operation, keys.dtype)
    wide = far_keys < FAR_BLOCK
    # The widest heads that get the full tile would fill all 255 registers of sm_80, so they read half a block at once.
    is_tight = _side(dim) * keys.itemsize == _NARROW_BYTES
    read_keys = far_keys // 2 if is_tight else far_keys
    if splits:
        # How many tiles there are is known only on the device, so a few lanes take turns at them.
        _attend_far[kv_heads, splits, min(triton.cdiv(rows, 4), _MOST_LANES)](
            *tensors,
            *(reach.lasts, batch.starts, reach.table),
            *(reach.sequences, reach.boundaries, tiles.leaders, tiles.number, table_width, tiles.rows),
            *(*sizes, far_queries, read_keys, FAR_BLOCK // read_keys),
            num_warps=8 if wide else 4,
            num_stages=2 if wide or is_tight else 3,
            enable_fp_fusion=False,
        )
    _attend_near[rows, kv_heads](
        *tensors,
        *(sinks, out, reach.lasts, reach.boundaries, reach.near),
        *(*sizes, _side(group), far_keys * NEAR_KEYS // FAR_BLOCK, reach.near.shape[1]),
        num_warps=8 if wide else 4,
        maxnreg=255 if wide else None,  # left to itself, the assembler may spill in order to stay at 128
        enable_fp_fusion=False,
    )
    return out


def _far_tile(operation: Attend, dtype: torch.dtype) -> tuple[int, int]:
    """How many queries meet how many far keys at once."""
    widening = max(_side(operation.kind.head_dim) * dtype.itemsize // _NARROW_BYTES, 1)
    return _side(max(_QUERIES // widening, operation.heads // operation.kind.kv_heads)), _side(FAR_BLOCK // widening)


def _side(size: int) -> int:
    return max(triton.next_power_of_2(size), _LEAST_SIDE)
