"""An indexer's choice of groups of positions, and where attention finds the chosen ones."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.reach import NEAR_KEYS, Reach
from forerun.ops.operations import Attend, Select
from forerun.paging.layout import PAGE_SLOTS

_SLOTS = tl.constexpr(PAGE_SLOTS)
_NEAR = tl.constexpr(NEAR_KEYS)
_GROUPS = tl.constexpr(32)  # for one program
_HEADS = tl.constexpr(16)  # at once: the least side of an operand of the tensor cores
_MOST_RANKS = 1 << 24  # of groups, for the rows that choose at once


@triton.jit(do_not_specialize=["page_table", "sequences", "lasts", "boundaries", "near", "table_width", "width"])
def _rank_groups(
    queries: tl.tensor,
    keys: tl.tensor,
    ranks: tl.tensor,
    page_table: tl.tensor,
    sequences: tl.tensor,
    lasts: tl.tensor,
    boundaries: tl.tensor,
    near: tl.tensor,
    table_width: tl.int32,
    width: tl.int32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A rank is a score's bits, which have its order, less the group's number. No two are equal."""
    row, first = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * _GROUPS
    number, element = first + tl.arange(0, _GROUPS), tl.arange(0, BLOCK)[None, :]
    last, position = tl.load(lasts + row), (number + 1) * GROUP - 1
    scores = tl.full((_GROUPS,), 0, tl.float32)
    if first * GROUP <= last:
        seen, past = position <= last, position - tl.load(boundaries + row)
        page = tl.load(page_table + tl.load(sequences + row) * table_width + position // _SLOTS, past < 0, other=0)
        place = tl.load(near + row * _NEAR + past, seen & (past >= 0), other=0)
        place = tl.where(past < 0, page * _SLOTS + position % _SLOTS, place)
        key = tl.load(keys + place[:, None] * DIM + element, seen[:, None] & (element < DIM), other=0.0)
        for start in tl.range(0, HEADS, _HEADS, num_stages=1):
            head = start + tl.arange(0, _HEADS)[:, None]
            query = tl.load(queries + (row * HEADS + head) * DIM + element, (head < HEADS) & (element < DIM), other=0.0)
            products = tl.dot(query, tl.trans(key), input_precision="ieee")
            scores += tl.sum(tl.where(products > 0, products, 0.0), 0)
    # A group that is not seen has a score of 0 and a higher number than all that are.
    rank = (scores.to(tl.int32, bitcast=True).to(tl.int64) << 32) - number
    tl.store(ranks + row * width + number, rank, number < width)


def select(operation: Select, queries: Tensor, keys: Tensor, reach: Reach) -> Tensor:
    """Over one layer's keys, whose type the queries have. No shape depends on a value, so a graph can capture it."""
    count, dim, table_width = operation.out.width, operation.kind.head_dim, reach.table.shape[1]
    width = max(table_width * PAGE_SLOTS // operation.group, count)
    together, chosen = min(max(_MOST_RANKS // width, 1), 2**15), []
    for rows in (slice(first, first + together) for first in range(0, len(queries), together)):
        ranks = queries.new_empty((len(queries[rows]), width), dtype=torch.int64)
        _rank_groups[triton.cdiv(width, _GROUPS.value), len(ranks)](
            *(queries[rows].clone(), keys, ranks, reach.table),  # the copy is aligned, as one kernel for all rows needs
            *(reach.sequences[rows], reach.lasts[rows], reach.boundaries[rows], reach.near[rows], table_width, width),
            *(queries.shape[1] // dim, operation.group, dim, max(triton.next_power_of_2(dim), _HEADS.value)),
            enable_fp_fusion=False,
        )
        chosen.append(ranks.topk(count, sorted=False).indices.sort().values.float())
    return torch.cat(chosen)


def selected_reach(operation: Attend, selection: Tensor, reach: Reach) -> Reach:
    """One without far keys, whose near keys are all those that a row attends to."""
    group, count, lasts = operation.group, selection.shape[1], reach.lasts[:, None]
    index = torch.arange(triton.cdiv((count + 1) * group, NEAR_KEYS) * NEAR_KEYS, device=selection.device)
    dropped = ((lasts + 1) // group - count).clamp(min=0) * group
    chosen = selection.long()[:, (index // group).clamp(max=count - 1)] * group + index % group
    positions = torch.where(index < count * group, chosen, index + dropped)
    unseen = positions > lasts
    positions = positions.masked_fill(unseen, 0)
    past = positions - reach.boundaries[:, None]
    pages = reach.table[reach.sequences[:, None], positions // PAGE_SLOTS]
    far = pages * (operation.kind.kv_heads * PAGE_SLOTS) + positions % PAGE_SLOTS
    places = torch.where(past < 0, far, reach.near.gather(1, past.clamp(min=0))).masked_fill(unseen, -1)
    return replace(reach, boundaries=torch.zeros_like(reach.boundaries), near=places)
