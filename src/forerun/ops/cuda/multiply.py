"""Matrix products, with the bias, the activation and the residual sum fused in.

The weights are the tensor cores' tall operand and the rows their narrow one, so one row costs what a tile of them does.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.elementwise import applied, narrowed
from forerun.ops.cuda.matrix import Matrix
from forerun.ops.cuda.pieces import Fields, Piece, weights_at
from forerun.ops.cuda.tiles import TILES, Tile, choose_tile
from forerun.ops.types import BAND, is_gated

_BAND = tl.constexpr(BAND)
_JOINED_ROWS = tl.constexpr(32)
_MOST_SPLITS = tl.constexpr(4)
_NEIGHBOURS = tl.constexpr(8)
_REORDERED = tl.constexpr(1024)  # inputs, by one program
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
_LEAST_STEPS = 4  # of a split, to fill its pipeline


class Groups(NamedTuple):
    """Which expert multiplies which rows, in int32."""

    order: Tensor
    """The numbers of the results' rows, sorted by expert."""
    tiles: Tensor
    """[tiles, 3]: an expert, the tile's first entry in `order`, and the end of the expert's. Some tiles are empty."""
    experts: Tensor
    """Of each of the results' rows."""
    tile: Tile


class _Ending(NamedTuple):
    """What becomes of the sums. Kernels take it as one argument."""

    out: Tensor
    outputs: int
    stride: int
    bias: Tensor | None = None
    residual: Tensor | None = None
    residual_stride: int = 0


@triton.jit
def _own_tile() -> tuple[tl.tensor, tl.tensor]:
    """Among the rows and among the outputs. Programs that run together share both operands, in the L2 cache."""
    down, across = tl.num_programs(0), tl.num_programs(1)
    return tl.swizzle2d(0, tl.program_id(1) * down + tl.program_id(0), down, across, _NEIGHBOURS)


@triton.jit
def _sums(
    x: tl.tensor,
    live: tl.tensor,
    fields: Fields,
    band: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    inputs: tl.tensor,
    steps: tl.tensor,
    CODING: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """[outputs, rows]: the rows at `x` times the weights of the steps from `first` to `end`, in that order."""
    PARTS: tl.constexpr = CODING.width // INPUTS
    row = tl.arange(0, band.shape[0])[:, None] % _BAND
    sums = tl.full((band.shape[0], x.shape[0]), 0, tl.float32)
    for part in range(first * PARTS, end * PARTS):
        column = part * INPUTS + tl.arange(0, INPUTS)[:, None]
        operand = tl.load(x[None, :] + column, live[None, :] & (column < inputs), other=0.0)
        weights = weights_at(fields, band, row, part * INPUTS, steps, CODING, INPUTS, operand.dtype)
        sums = tl.dot(weights, operand, sums, input_precision="ieee")
    return sums


@triton.jit
def _bands(tile: tl.tensor, bands: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """[OUTPUTS, 1]. A tile that reaches past the last band reads that one again."""
    return tl.minimum((tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]) // _BAND, bands - 1).to(tl.int64)


@triton.jit
def _emit(
    y: tl.tensor,
    ending: _Ending,
    shift: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    tile: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    """Finish the sums `y`, which are [rows, outputs], and store them `shift` rows further down."""
    ROWS: tl.constexpr = y.shape[0]
    OUTPUTS: tl.constexpr = y.shape[1]
    GATED: tl.constexpr = ACTIVATION != "none" and ACTIVATION != "gelu_tanh" and ACTIVATION != "relu2"
    column = tile * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    if bias is not None:
        y += tl.load(bias + column, column < ending.outputs * (2 if GATED else 1), other=0.0)
    if ACTIVATION == "gelu_tanh":
        y = applied(y, "gelu_tanh")
    elif ACTIVATION == "relu2":
        y = tl.where(y < 0, 0.0, y * y)
    elif GATED:
        gate, up = y.reshape(ROWS, OUTPUTS // 2, 2).split()
        column = tile * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)[None, :]
        if ACTIVATION == "swiglu":
            y = applied(gate, "silu") * up
        elif ACTIVATION == "geglu":
            y = applied(gate, "gelu_tanh") * up
        else:
            gate, up = tl.where(gate > 7, 7.0, gate), tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up))
            y = gate * applied(1.702 * gate, "sigmoid") * (up + 1)
    mask = live[:, None] & (column < ending.outputs)
    if ending.residual is not None:
        y += tl.load(ending.residual + row[:, None] * ending.residual_stride + column, mask, other=0.0)
    out = ending.out + (shift + row[:, None]) * ending.stride + column
    tl.store(out, narrowed(y, out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows", "bands", "steps", "share"])
def _multiply(
    x: tl.tensor,
    fields: Fields,
    ending: _Ending,
    rows: tl.int32,
    inputs: tl.int32,
    bands: tl.int32,
    steps: tl.int32,
    share: tl.int32,
    ALL_SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CODING: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """A split has `share` of the `steps`, and is summed from zero. Without ALL_SPLITS, split i goes to `out[i]`."""
    down, tile = _own_tile()
    row, band = down.to(tl.int64) * ROWS + tl.arange(0, ROWS), _bands(tile, bands, OUTPUTS)
    x, live, split = x + row * inputs, row < rows, tl.program_id(2)
    if ALL_SPLITS:
        y = tl.full((OUTPUTS, ROWS), 0, tl.float32)
        for first in range(0, steps, share):
            y += _sums(x, live, fields, band, first, tl.minimum(first + share, steps), inputs, steps, CODING, INPUTS)
    else:
        first = split * share
        y = _sums(x, live, fields, band, first, tl.minimum(first + share, steps), inputs, steps, CODING, INPUTS)
    _emit(tl.trans(y), ending, split.to(tl.int64) * rows, ending.bias, row, live, tile, ACTIVATION)


@triton.jit(do_not_specialize=["bands", "steps", "repeats"])
def _multiply_grouped(
    x: tl.tensor,
    fields: Fields,
    ending: _Ending,
    order: tl.tensor,
    tiles: tl.tensor,
    inputs: tl.int32,
    bands: tl.int32,
    steps: tl.int32,
    repeats: tl.int32,
    ACTIVATION: tl.constexpr,
    CODING: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    down, tile = _own_tile()
    tiles += 3 * down
    first, end = tl.load(tiles + 1), tl.load(tiles + 2)
    if first < end:
        entry, before = first + tl.arange(0, ROWS), tl.load(tiles).to(tl.int64) * bands
        live = entry < end
        row = tl.load(order + entry, live, other=0)
        source, band = x + (row // repeats).to(tl.int64) * inputs, before + _bands(tile, bands, OUTPUTS)
        y = _sums(source, live, fields, band, 0, steps, inputs, steps, CODING, INPUTS)
        bias = None if ending.bias is None else ending.bias + before * _BAND
        _emit(tl.trans(y), ending, 0, bias, row.to(tl.int64), live, tile, ACTIVATION)


@triton.jit(do_not_specialize=["rows", "splits"])
def _join_splits(
    partial: tl.tensor,
    ending: _Ending,
    experts: tl.tensor,
    rows: tl.int32,
    height: tl.int32,
    splits: tl.int32,
    HALVES: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """With HALVES, the sums of the gate come before those of the up projection."""
    row, tile = tl.program_id(0).to(tl.int64) * _JOINED_ROWS + tl.arange(0, _JOINED_ROWS), tl.program_id(1)
    column = tile * _BAND + tl.arange(0, _BAND)[None, :]
    partial += row[:, None] * height + (column % 2 * ending.outputs + column // 2 if HALVES else column)
    y = tl.full((_JOINED_ROWS, _BAND), 0, tl.float32)
    for split in tl.static_range(_MOST_SPLITS):
        # Triton 3.9's interpreter makes no mask of a scalar's comparison, so that one goes through `where`.
        y += tl.load(partial, (row[:, None] < tl.where(split < splits, rows, 0)) & (column < height), other=0.0)
        partial += rows.to(tl.int64) * height
    bias = ending.bias
    if experts is not None:
        bias += tl.load(experts + row, row < rows, other=0)[:, None] * tl.num_programs(1) * _BAND
    _emit(y, ending, 0, bias, row, row < rows, tile, ACTIVATION)


@triton.jit(do_not_specialize=["repeats"])
def _reorder(
    x: tl.tensor, order: tl.tensor, experts: tl.tensor, out: tl.tensor, inputs: tl.int32, repeats: tl.int32
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _REORDERED + tl.arange(0, _REORDERED)
    if experts is not None:
        order += tl.load(experts + row) * inputs
    inside = column < inputs
    source = x + row // repeats * inputs + tl.load(order + column, inside, other=0)
    tl.store(out + row * inputs + column, tl.load(source, inside), inside)


def possible_tiles(matrix: Matrix) -> tuple[Tile, ...]:
    """The largest has no registers for a second set of sums, or for results that a gate has not halved.

    float32 has none for any but the smallest.
    """
    if matrix.storage == "float32":
        return TILES[:1]
    whole = not matrix.experts and len(matrix.pieces) == 1 and _share(matrix) == matrix.pieces[0].steps
    return TILES if whole and is_gated(matrix.activation) else TILES[:-1]


def multiply(
    x: Tensor, matrix: Matrix, residual: Tensor | None, dtype: torch.dtype, tile: Tile | None = None
) -> Tensor:
    """`x` is contiguous, and has the operands' type."""
    rows, steps, share = len(x), matrix.pieces[0].steps, _share(matrix)
    own = tile or choose_tile(matrix.tiles, rows, matrix.height)
    splits = 1 if own.sums_splits else triton.cdiv(steps, share)

    def launch(piece: Piece, ending: _Ending, activation: str) -> None:
        _multiply[triton.cdiv(rows, own.rows), triton.cdiv(piece.rows, own.outputs), splits](
            *(_in_order(x, piece, None, 1), piece.fields, ending, rows, matrix.inputs, piece.bands, steps, share),
            *(own.sums_splits and share < steps, activation),
            **_options(piece, own),
        )

    out = x.new_empty((rows, matrix.outputs), dtype=dtype)
    return _compute(launch, matrix, splits, residual, None, out)


def multiply_grouped(x: Tensor, stack: Matrix, groups: Groups, repeats: int, dtype: torch.dtype) -> Tensor:
    """Row i of the result is row `i // repeats` of `x` times the matrix of its expert."""

    def launch(piece: Piece, ending: _Ending, activation: str) -> None:
        _multiply_grouped[len(groups.tiles), triton.cdiv(piece.rows, groups.tile.outputs)](
            *(_in_order(x, piece, groups.experts, repeats), piece.fields, ending, groups.order, groups.tiles),
            *(stack.inputs, piece.bands, piece.steps, repeats if piece.order is None else 1, activation),
            **_options(piece, groups.tile),
        )

    out = x.new_empty((len(groups.order), stack.outputs), dtype=dtype)
    return _compute(launch, stack, 1, None, None if stack.bias is None else groups.experts, out)


def _compute(
    launch: Callable[[Piece, _Ending, str], None],
    matrix: Matrix,
    splits: int,
    residual: Tensor | None,
    experts: Tensor | None,
    out: Tensor,
) -> Tensor:
    """Where there are several splits or pieces, each leaves its bare sums for one more launch to finish."""
    stride = 0 if residual is None else residual.stride(0)
    ending = _Ending(out, matrix.outputs, matrix.outputs, matrix.bias, residual, stride)
    if splits == len(matrix.pieces) == 1:
        launch(matrix.pieces[0], ending, matrix.activation)
        return out
    rows, height, start = len(out), matrix.height, 0
    partial = out.new_empty((splits, rows, height), dtype=torch.float32)
    for piece in matrix.pieces:
        launch(piece, _Ending(partial[:, :, start:] if start else partial, piece.rows, height), "none")
        start += piece.rows
    halves = is_gated(matrix.activation) and len(matrix.pieces) > 1
    _join_splits[triton.cdiv(rows, _JOINED_ROWS.value), triton.cdiv(height, BAND)](
        partial, ending, experts, rows, height, splits, halves, matrix.activation, enable_fp_fusion=False
    )
    return out


def _share(matrix: Matrix) -> int:
    """The steps of one split, whatever the tile.

    A matrix with few outputs is split along its inputs, so that every multiprocessor helps to read it for a few rows.
    """
    steps, bands = matrix.pieces[0].steps, triton.cdiv(matrix.height, BAND)
    wanted = min(triton.cdiv(_ENOUGH_PROGRAMS, bands), steps // _LEAST_STEPS, _MOST_SPLITS.value)
    return triton.cdiv(steps, max(wanted, 1))


def _in_order(x: Tensor, piece: Piece, experts: Tensor | None, repeats: int) -> Tensor:
    """If the piece has an order of its own: a row for each result, with the inputs in that order."""
    if piece.order is None:
        return x
    out = x.new_empty((len(x) * repeats, x.shape[1]))
    _reorder[len(out), triton.cdiv(x.shape[1], _REORDERED.value)](x, piece.order, experts, out, x.shape[1], repeats)
    return out


def _options(piece: Piece, tile: Tile) -> dict[str, object]:
    return {
        "CODING": piece.coding,
        "ROWS": tile.rows,
        "OUTPUTS": tile.outputs,
        "INPUTS": min(32 if piece.coding.bits and tile.sums_splits else tile.inputs, piece.coding.width),
        "num_warps": tile.warps,
        "num_stages": tile.stages + (piece.coding.bits != 0 and not tile.sums_splits),  # its steps are small
        "maxnreg": 255,  # or the assembler spills a few registers to fit more programs
        "enable_fp_fusion": False,
    }
