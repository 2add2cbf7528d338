"""Matrix products, with the bias, the activation and the residual sum fused in.

The weights are the tensor cores' tall operand and the rows their narrow one, so one row costs what a tile of them does.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.elementwise import applied, narrowed
from forerun.ops.cuda.matrix import TILE_OUTPUTS, Matrix, tile_inputs
from forerun.ops.types import QUANTIZATION_GROUP

TILE_ROWS = 32

_ROWS = tl.constexpr(TILE_ROWS)
_OUTPUTS = tl.constexpr(TILE_OUTPUTS)
_GROUP = tl.constexpr(QUANTIZATION_GROUP)
_MOST_SPLITS = tl.constexpr(4)
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
_LEAST_STEPS = 4  # of a split, to fill its pipeline


class Groups(NamedTuple):
    """Which expert multiplies which rows. Both are int32."""

    order: Tensor
    """The numbers of the results' rows, sorted by expert."""
    tiles: Tensor
    """[tiles, 3]: an expert, the tile's first entry in `order`, and the end of the expert's. Some tiles are empty."""


@triton.jit
def _tile(
    values: tl.tensor, scales: tl.tensor, index: tl.tensor, STORAGE: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """[_OUTPUTS, INPUTS] weights, in the operands' type."""
    WIDTH: tl.constexpr = INPUTS // 2 if STORAGE == "int4" else INPUTS
    GROUPS: tl.constexpr = INPUTS // _GROUP
    output = index * _OUTPUTS + tl.arange(0, _OUTPUTS)[:, None]
    tile = tl.load(values + output * WIDTH + tl.arange(0, WIDTH)[None, :])
    if scales is not None:
        # 0x6400 + n is the float16 1024 + n, and far cheaper to make than by converting n.
        bits = tile.to(tl.uint8, bitcast=True).to(tl.uint16)
        if STORAGE == "int4":
            steps = (tl.join(bits & 15, bits >> 4) | 0x6400).to(tl.float16, bitcast=True) - (1024 + 8)
        else:
            steps = (bits ^ 0x6480).to(tl.float16, bitcast=True) - (1024 + 128)
        scale = tl.load(scales + output * GROUPS + tl.arange(0, GROUPS)[None, :])
        tile = (steps.reshape(_OUTPUTS, GROUPS, _GROUP) * scale[:, :, None]).reshape(_OUTPUTS, INPUTS)
    return tile


@triton.jit
def _sums(
    x: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    offset: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    inputs: tl.tensor,
    STORAGE: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """[_ROWS, _OUTPUTS]: the rows at `x` times the tiles from `offset + first` to `offset + end`, in that order."""
    sums = tl.full((_OUTPUTS, _ROWS), 0, tl.float32)
    for step in range(first, end):
        column = step * INPUTS + tl.arange(0, INPUTS)[:, None]
        operand = tl.load(x[None, :] + column, live[None, :] & (column < inputs), other=0.0)
        sums = tl.dot(_tile(values, scales, offset + step, STORAGE, INPUTS), operand, sums, input_precision="ieee")
    return tl.trans(sums)


@triton.jit
def _emit(
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    tile: tl.tensor,
    outputs: tl.tensor,
    residual_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    """Finish and store the sums `y`, which are [_ROWS, _OUTPUTS]."""
    column = tile * _OUTPUTS + tl.arange(0, _OUTPUTS)[None, :]
    if bias is not None:
        y += tl.load(bias + column)
    if ACTIVATION == "gelu_tanh":
        y = applied(y, "gelu_tanh")
    elif ACTIVATION != "none":
        gate, up = y.reshape(_ROWS, _OUTPUTS // 2, 2).split()
        column = tile * (_OUTPUTS // 2) + tl.arange(0, _OUTPUTS // 2)[None, :]
        if ACTIVATION == "swiglu":
            y = applied(gate, "silu") * up
        elif ACTIVATION == "geglu":
            y = applied(gate, "gelu_tanh") * up
        else:
            gate, up = tl.where(gate > 7, 7.0, gate), tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up))
            y = gate * applied(1.702 * gate, "sigmoid") * (up + 1)
    mask = live[:, None] & (column < outputs)
    if residual is not None:
        y += tl.load(residual + row[:, None] * residual_stride + column, mask, other=0.0)
    tl.store(out + row[:, None] * outputs + column, narrowed(y, out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows", "steps", "share"])
def _multiply(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    inputs: tl.int32,
    outputs: tl.int32,
    residual_stride: tl.int32,
    steps: tl.int32,
    share: tl.int32,
    STORAGE: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Split i sums `share` of the `steps` tiles of inputs into `out[i]`."""
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    tile, split, live = tl.program_id(1).to(tl.int64), tl.program_id(2), row < rows
    first, end = split * share, tl.minimum(split * share + share, steps)
    y = _sums(x + row * inputs, live, values, scales, tile * steps, first, end, inputs, STORAGE, INPUTS)
    out += split.to(tl.int64) * rows * outputs
    _emit(y, bias, residual, out, row, live, tile, outputs, residual_stride, ACTIVATION)


@triton.jit(do_not_specialize=["rows", "splits"])
def _join_splits(
    partial: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    outputs: tl.int32,
    residual_stride: tl.int32,
    splits: tl.int32,
    ACTIVATION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    tile = tl.program_id(1).to(tl.int64)
    partial += row[:, None] * width + tile * _OUTPUTS + tl.arange(0, _OUTPUTS)[None, :]
    y = tl.full((_ROWS, _OUTPUTS), 0, tl.float32)
    for split in tl.static_range(_MOST_SPLITS):
        # Triton 3.9's interpreter makes no mask of a scalar's comparison, so that one goes through `where`.
        y += tl.load(partial, row[:, None] < tl.where(split < splits, rows, 0), other=0.0)
        partial += rows.to(tl.int64) * width
    _emit(y, bias, residual, out, row, row < rows, tile, outputs, residual_stride, ACTIVATION)


@triton.jit(do_not_specialize=["steps", "repeats"])
def _multiply_grouped(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    inputs: tl.int32,
    outputs: tl.int32,
    steps: tl.int32,
    repeats: tl.int32,
    STORAGE: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    tiles += 3 * tl.program_id(0)
    first, end = tl.load(tiles + 1), tl.load(tiles + 2)
    if first < end:
        entry, tile = first + tl.arange(0, _ROWS), tl.program_id(1)
        live, tiles_before = entry < end, tl.load(tiles).to(tl.int64) * tl.num_programs(1)
        row = tl.load(order + entry, live, other=0)
        source, offset = x + (row // repeats).to(tl.int64) * inputs, (tiles_before + tile) * steps
        y = _sums(source, live, values, scales, offset, 0, steps, inputs, STORAGE, INPUTS)
        own_bias = None if bias is None else bias + tiles_before * _OUTPUTS
        _emit(y, own_bias, None, out, row.to(tl.int64), live, tile, outputs, 0, ACTIVATION)


def multiply(x: Tensor, matrix: Matrix, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x` is contiguous, and has the operands' type."""
    rows, (tiles, steps) = len(x), matrix.values.shape[:2]
    # A matrix with few outputs is split along its inputs, so that every multiprocessor helps to read it.
    wanted = min(triton.cdiv(_ENOUGH_PROGRAMS, tiles), steps // _LEAST_STEPS, _MOST_SPLITS.value)
    share = triton.cdiv(steps, max(wanted, 1))
    splits = triton.cdiv(steps, share)
    # Tiles of rows come first: programs that read the same weights run together, and meet them in the L2 cache.
    grid = (triton.cdiv(rows, TILE_ROWS), tiles, splits)
    out = x.new_empty((rows, matrix.outputs), dtype=dtype)
    stride = 0 if residual is None else residual.stride(0)

    def launch(bias: Tensor | None, residual: Tensor | None, sums: Tensor, activation: str) -> None:
        _multiply[grid](
            *(x, matrix.values, matrix.scales, bias, residual, sums),
            *(rows, matrix.inputs, sums.shape[-1], stride, steps, share),
            *(matrix.storage, tile_inputs(matrix.storage), activation),
            **_options(matrix),
        )

    if splits == 1:
        launch(matrix.bias, residual, out, matrix.activation)
        return out
    width = tiles * TILE_OUTPUTS
    partial = x.new_empty((splits, rows, width), dtype=torch.float32)
    launch(None, None, partial, "none")
    _join_splits[grid[:2]](
        *(partial, matrix.bias, residual, out, rows, width, matrix.outputs, stride, splits, matrix.activation),
        enable_fp_fusion=False,
    )
    return out


def multiply_grouped(x: Tensor, stack: Matrix, groups: Groups, repeats: int, dtype: torch.dtype) -> Tensor:
    """Row i of the result is row `i // repeats` of `x` times the matrix of its expert."""
    _, tiles, steps = stack.values.shape[:3]
    out = x.new_empty((len(groups.order), stack.outputs), dtype=dtype)
    _multiply_grouped[len(groups.tiles), tiles](
        *(x, stack.values, stack.scales, stack.bias, out, *groups, stack.inputs, stack.outputs, steps, repeats),
        *(stack.storage, tile_inputs(stack.storage), stack.activation),
        **_options(stack),
    )
    return out


def _options(matrix: Matrix) -> dict[str, int]:
    return {"num_warps": 4, "num_stages": 3 if matrix.scales is None else 4, "enable_fp_fusion": False}
