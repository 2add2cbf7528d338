"""Routing, and the products of a layer's experts.

A choice is one of a row's experts, and has the number `row * count + rank`. The choices are sorted by expert and cut
into tiles, so an expert is read once for each tile of the rows that chose it, and never if none did.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.elementwise import applied, narrowed
from forerun.ops.cuda.matrix import Matrix
from forerun.ops.cuda.multiply import Groups, multiply_grouped
from forerun.ops.cuda.tiles import Tile, choose_tile

_CHOICES = tl.constexpr(512)  # that are sorted at once
_ELEMENTS = 1024  # for one program


@triton.jit(do_not_specialize=["rows", "count"])
def _route(
    logits: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    eps: tl.float32,
    out: tl.tensor,
    rows: tl.int32,
    experts: tl.int32,
    stride: tl.int32,
    count: tl.int32,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """With `eps`, it routes by sigmoids."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, EXPERTS)[None, :]
    mask = (row < rows) & (expert < experts)
    logit = tl.load(logits + row * stride + expert, mask, other=-float("inf"))
    score = logit
    if eps is not None:
        weight = applied(logit, "sigmoid")
        score = tl.where(mask, weight, -float("inf"))
        if bias is not None:
            score += tl.load(bias + expert, expert < experts, other=0.0)
    ordered = tl.where(score == score, score, float("inf"))  # NaN would equal no maximum
    ranks = tl.full((ROWS, EXPERTS), -1, tl.int32)
    for rank in range(count):
        free = ranks < 0
        best = tl.max(tl.where(free, ordered, -float("inf")), 1, keep_dims=True)
        winner = tl.min(tl.where(free & (ordered == best), expert, EXPERTS), 1, keep_dims=True)
        ranks = tl.where(expert == winner, rank, ranks)
    chosen = mask & (ranks >= 0)
    if eps is None:
        weight = tl.exp(logit - tl.max(ordered, 1, keep_dims=True))
        weight /= tl.sum(tl.where(chosen if RENORMALIZE else mask, weight, 0.0), 1, keep_dims=True)
    elif RENORMALIZE:
        weight /= tl.sum(tl.where(chosen, weight, 0.0), 1, keep_dims=True) + eps
    if scales is not None:
        weight *= tl.load(scales + expert, expert < experts, other=0.0)
    out += row * 2 * count + ranks
    tl.store(out, tl.broadcast_to(expert.to(tl.float32), (ROWS, EXPERTS)), chosen)
    tl.store(out + count, weight, chosen)


@triton.jit
def _chosen(
    routing: tl.tensor, choice: tl.tensor, choices: tl.tensor, count: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """The experts of these choices, and past the last choice a number that no expert has."""
    return tl.load(routing + choice // count * stride + choice % count, choice < choices, other=2.0**30).to(tl.int32)


@triton.jit
def _first_tile(expert: tl.tensor, choices_before: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Either bound leaves every earlier expert enough tiles, and needs no count of theirs."""
    return tl.minimum(choices_before, choices_before // ROWS + expert)


@triton.jit(do_not_specialize=["choices", "count"])
def _group(
    routing: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    experts: tl.tensor,
    choices: tl.int32,
    count: tl.int32,
    stride: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    """One program lists one expert's choices, and describes its tiles."""
    expert, lane = tl.program_id(0), tl.arange(0, _CHOICES)
    first = tl.full((), 0, tl.int32)
    for start in range(0, choices, _CHOICES):
        first += tl.sum((_chosen(routing, start + lane, choices, count, stride) < expert).to(tl.int32), 0)
    end = first
    for start in range(0, choices, _CHOICES):
        own = _chosen(routing, start + lane, choices, count, stride) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), 0) - 1, start + lane, own)
        tl.store(experts + start + lane, expert, own)
        end += tl.sum(own.to(tl.int32), 0)
    for tile in range(_first_tile(expert, first, ROWS), _first_tile(expert + 1, end, ROWS)):
        tl.store(tiles + 3 * tile, expert)
        tl.store(tiles + 3 * tile + 1, first)
        tl.store(tiles + 3 * tile + 2, end)
        first += ROWS


@triton.jit(do_not_specialize=["rows", "count"])
def _mix_experts(
    results: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    count: tl.int32,
    weight_stride: tl.int32,
    residual_stride: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < width)
    y = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for rank in range(count):
        weight = tl.load(weights + row * weight_stride + rank, row < rows, other=0.0)
        y += weight * tl.load(results + (row * count + rank) * width + column, mask, other=0.0)
    if residual is not None:
        y += tl.load(residual + row * residual_stride + column, mask, other=0.0)
    tl.store(out + row * width + column, narrowed(y, out.dtype.element_ty), mask)


def route(
    logits: Tensor,
    count: int,
    renormalize: bool,
    scales: Tensor | None,
    bias: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """With `eps` it is a `SigmoidRoute`."""
    rows, experts = logits.shape
    block = triton.next_power_of_2(experts)
    together = max(_ELEMENTS // 2 // block, 1)
    out = logits.new_empty((rows, 2 * count))
    _route[(triton.cdiv(rows, together),)](
        logits,
        scales,
        bias,
        eps,
        out,
        rows,
        experts,
        logits.stride(0),
        count,
        renormalize,
        together,
        block,
        enable_fp_fusion=False,
    )
    return out


def mix_experts(
    x: Tensor,
    routing: Tensor,
    up: Matrix,
    down: Matrix,
    residual: Tensor | None,
    dtype: torch.dtype,
    tile: Tile | None = None,
) -> Tensor:
    """`x` is an operand of `up`. Only the card knows who chose what, so the tile goes by an expert's mean share."""
    rows, count, width = len(x), routing.shape[1] // 2, down.outputs
    tile = tile or choose_tile(up.tiles, triton.cdiv(rows * count, up.experts), down.outputs * up.experts)
    groups = group_choices(routing, up.experts, tile)
    results = multiply_grouped(multiply_grouped(x, up, groups, count, down.operand), down, groups, 1, torch.float32)
    columns = min(triton.next_power_of_2(width), _ELEMENTS)
    together = _ELEMENTS // columns
    out = x.new_empty((rows, width), dtype=dtype)
    _mix_experts[triton.cdiv(rows, together), triton.cdiv(width, columns)](
        *(results, routing[:, count:], residual, out, rows, width, count, routing.stride(0)),
        *(0 if residual is None else residual.stride(0), together, columns),
        enable_fp_fusion=False,
    )
    return out


def group_choices(routing: Tensor, experts: int, tile: Tile) -> Groups:
    count = routing.shape[1] // 2
    choices = len(routing) * count
    order = routing.new_empty(choices, dtype=torch.int32)
    tiles = order.new_empty((min(choices, choices // tile.rows + experts), 3))
    groups = Groups(order, tiles, torch.empty_like(order), tile)
    _group[(experts,)](routing, order, tiles, groups.experts, choices, count, routing.stride(0), tile.rows)
    return groups
