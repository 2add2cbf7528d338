"""Matrix products, with the bias, the activation and the residual sum fused in.

The weights are the tensor cores' tall operand and the rows their narrow one, so one row costs what a tile of them does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.matrix import TILE_OUTPUTS, Matrix, tile_inputs
from forerun.ops.cuda.norm import narrowed
from forerun.ops.types import QUANTIZATION_GROUP

_ROWS = tl.constexpr(32)
_OUTPUTS = tl.constexpr(TILE_OUTPUTS)
_GROUP = tl.constexpr(QUANTIZATION_GROUP)
_MOST_SPLITS = tl.constexpr(4)
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
_LEAST_STEPS = 4  # of a split, to fill its pipeline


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
def _emit(
    y: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Finish and store the sums `y`, which are [_ROWS, _OUTPUTS]."""
    column = tile * _OUTPUTS + tl.arange(0, _OUTPUTS)
    if bias is not None:
        y += tl.load(bias + column)[None, :]
    if ACTIVATION == "swiglu":
        gate, up = y.reshape(_ROWS, _OUTPUTS // 2, 2).split()
        y = gate / (1 + tl.exp(-gate)) * up
        column = tile * (_OUTPUTS // 2) + tl.arange(0, _OUTPUTS // 2)
    elif ACTIVATION == "gelu_tanh":
        y = y / (1 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y)))  # (1 + tanh(z)) / 2 is sigmoid(2z)
    out += row[:, None] * outputs + column[None, :]
    mask = (row < rows)[:, None] & (column < outputs)[None, :]
    if ADD:
        y += tl.load(out, mask, other=0.0)
    tl.store(out, narrowed(y, out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows", "steps", "share"])
def _multiply(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    inputs: tl.int32,
    outputs: tl.int32,
    steps: tl.int32,
    share: tl.int32,
    STORAGE: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Split i sums `share` of the `steps` tiles of inputs, in ascending order, into `out[i]`."""
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    tile, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    x += row[None, :] * inputs
    sums = tl.full((_OUTPUTS, _ROWS), 0, tl.float32)
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        column = step * INPUTS + tl.arange(0, INPUTS)[:, None]
        operand = tl.load(x + column, (row < rows)[None, :] & (column < inputs), other=0.0)
        sums = tl.dot(
            _tile(values, scales, tile * steps + step, STORAGE, INPUTS), operand, sums, input_precision="ieee"
        )
    _emit(tl.trans(sums), bias, out + split.to(tl.int64) * rows * outputs, row, tile, rows, outputs, ACTIVATION, ADD)


@triton.jit(do_not_specialize=["rows", "splits"])
def _join_splits(
    partial: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    outputs: tl.int32,
    splits: tl.int32,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    tile = tl.program_id(1).to(tl.int64)
    partial += row[:, None] * width + tile * _OUTPUTS + tl.arange(0, _OUTPUTS)[None, :]
    y = tl.full((_ROWS, _OUTPUTS), 0, tl.float32)
    for split in tl.static_range(_MOST_SPLITS):
        # Triton 3.9's interpreter makes no mask of a scalar's comparison, so that one goes through `where`.
        y += tl.load(partial, row[:, None] < tl.where(split < splits, rows, 0), other=0.0)
        partial += rows.to(tl.int64) * width
    _emit(y, bias, out, row, tile, rows, outputs, ACTIVATION, ADD)


def multiply(x: Tensor, matrix: Matrix, out: Tensor, add: bool = False) -> Tensor:
    """Write or add the product to `out`, and return that. Both are contiguous, and `x` has the operands' type."""
    rows, (tiles, steps) = len(x), matrix.values.shape[:2]
    # A matrix with few outputs is split along its inputs, so that every multiprocessor helps to read it.
    wanted = min(triton.cdiv(_ENOUGH_PROGRAMS, tiles), steps // _LEAST_STEPS, _MOST_SPLITS.value)
    share = triton.cdiv(steps, max(wanted, 1))
    splits = triton.cdiv(steps, share)
    # Tiles of rows come first: programs that read the same weights run together, and meet them in the L2 cache.
    grid = (triton.cdiv(rows, _ROWS.value), tiles, splits)

    def launch(bias: Tensor | None, sums: Tensor, activation: str, add: bool) -> None:
        _multiply[grid](
            *(x, matrix.values, matrix.scales, bias, sums),
            *(rows, matrix.inputs, sums.shape[-1], steps, share),
            *(matrix.storage, tile_inputs(matrix.storage), activation, add),
            num_warps=4,
            num_stages=3 if matrix.scales is None else 4,
            enable_fp_fusion=False,
        )

    if splits == 1:
        launch(matrix.bias, out, matrix.activation, add)
        return out
    width = tiles * TILE_OUTPUTS
    partial = x.new_empty((splits, rows, width), dtype=torch.float32)
    launch(None, partial, "none", False)
    _join_splits[grid[:2]](
        partial, matrix.bias, out, rows, width, matrix.outputs, splits, matrix.activation, add, enable_fp_fusion=False
    )
    return out
