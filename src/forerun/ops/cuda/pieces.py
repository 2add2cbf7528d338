"""How rows of one format lie in the GPU's memory, and how a kernel turns them into weights.

A quantized piece keeps the codes and the scales that it was given. Its weights are worked out in registers, and are
those of `QuantizedMatrix.dequantize` in the type that is asked for.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from forerun.ops.blocks import E2M1_LEVELS, BlockFormat, QuantizedMatrix
from forerun.ops.types import BAND

_BAND = tl.constexpr(BAND)
_LOOKED_UP = 16  # rows, by one program


@dataclass(frozen=True)
class Coding:
    """What a kernel is compiled for. Floats need only the first field."""

    width: int
    """Inputs that lie together."""
    bits: int = 0
    zero: int = 0
    fraction: int = 0
    """If not 0, a code is a small float with this many bits after its exponent."""
    table: int = 0
    """If not 0, the levels as signed bytes, with the first in the lowest."""
    block: int = 0
    """0 if a row is one block."""
    group: int = 0
    run: int = 0
    """A power of two. So many inputs have the same scales."""
    scale_type: str = ""


class Fields(NamedTuple):
    """Padded with zeros to whole bands and steps. In a stack, each has the experts for a further, first axis."""

    body: Tensor
    """[bands, steps, BAND, width] floats or codes. Codes of under 8 bits have their low 2 or 4 here, without gaps."""
    high: Tensor | None = None
    """As `body`: the other bits of codes of 3, 5 or 6, in int32."""
    scales: Tensor | None = None
    """[bands, blocks or groups, BAND], like the rest. They are seen as int32, since Triton prefetches nothing less."""
    minimums: Tensor | None = None
    zero_points: Tensor | None = None
    group_scales: Tensor | None = None
    group_minimums: Tensor | None = None
    """None also where they have four bits, and lie in the bytes of the groups' scales."""


@dataclass(frozen=True, eq=False)
class Piece:
    rows: int
    coding: Coding
    fields: Fields
    order: Tensor | None = None
    """int32 [inputs], as in `QuantizedMatrix`."""

    @property
    def bands(self) -> int:
        return self.fields.body.shape[-4]

    @property
    def steps(self) -> int:
        return self.fields.body.shape[-3]

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for pieces that the same kernels can read."""
        return self.coding, *(each is None for each in (*self.fields, self.order))

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields if field is not None)


def lay_out(rows: Tensor | QuantizedMatrix, width: int) -> Piece:
    """On the device that `rows` are on."""
    if isinstance(rows, Tensor):
        return Piece(len(rows), Coding(width), Fields(_in_steps(rows, width)))
    form, inputs = rows.format, rows.shape[1]
    coding, padded = _coding(form, inputs, width), inputs + -inputs % width
    values, high = _in_steps(rows.codes, width), None
    if form.bits < 8:
        low = 2 if form.bits < 4 else 4
        high = _squeezed(values >> low, form.bits - low).view(torch.int32) if form.bits > low else None
        values = _squeezed(values & 2**low - 1, low)
    group_scales, group_minimums = rows.group_scales, rows.group_minimums
    if group_scales is not None and group_minimums is not None and form.group_bits == 4:
        group_scales, group_minimums = group_scales | group_minimums << 4, None

    def in_bands(field: Tensor | None, run: int) -> Tensor | None:
        if field is None:
            return None
        field = functional.pad(field, (0, triton.cdiv(padded, run or padded) - field.shape[1], 0, -len(field) % BAND))
        bands = field.unflatten(0, (-1, BAND)).mT
        return bands.clone(memory_format=torch.contiguous_format).view(torch.int32)

    of_blocks = (in_bands(field, coding.block) for field in (rows.scales, rows.minimums, rows.zero_points))
    of_groups = (in_bands(field, coding.group) for field in (group_scales, group_minimums))
    order = None if rows.order is None else rows.order.int()
    return Piece(len(rows), coding, Fields(values, high, *of_blocks, *of_groups), order)


def _coding(form: BlockFormat, inputs: int, width: int) -> Coding:
    block = form.block if form.block < inputs else 0
    fraction = 3 if form.fp8 else 1 if form.table == E2M1_LEVELS else 0
    table = sum(level % 256 << 8 * code for code, level in enumerate(form.table)) if form.table and not fraction else 0
    run = math.gcd(block, form.group, width)
    return Coding(width, form.bits, form.zero, fraction, table, block, form.group, run, form.scale_type)


def _in_steps(matrix: Tensor, width: int) -> Tensor:
    rows, columns = matrix.shape
    if rows % BAND or columns % width:
        matrix = functional.pad(matrix, (0, -columns % width, 0, -rows % BAND))
    return matrix.reshape(triton.cdiv(rows, BAND), BAND, -1, width).transpose(1, 2).contiguous()


def _squeezed(codes: Tensor, bits: int) -> Tensor:
    """As many to a byte as fit, with the first in the lowest bits."""
    count = 8 // bits
    result = codes[..., ::count].clone(memory_format=torch.contiguous_format)
    for place in range(1, count):
        result |= codes[..., place::count] << place * bits
    return result


@triton.jit
def _bits(words: tl.tensor, entry: tl.tensor, row: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A row's number in an entry of scales or the like, in the low bits."""
    return tl.load(words + entry * (_BAND * BITS // 32) + row // (32 // BITS)) >> row % (32 // BITS) * BITS


@triton.jit
def _scale(words: tl.tensor, entry: tl.tensor, row: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == "float16":
        scale = _bits(words, entry, row, 16).to(tl.int16).to(tl.float16, bitcast=True)
    elif TYPE == "bfloat16":
        scale = (_bits(words, entry, row, 16) << 16).to(tl.float32, bitcast=True)
    else:
        scale = _bits(words, entry, row, 32).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def _levels(codes: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """float16, which holds every level exactly. The codes are uint16."""
    if CODING.fraction != 0:
        # The code's bits become those of a float16 with a larger bias, which a power of two undoes.
        SIGN: tl.constexpr = 1 << CODING.bits - 1
        bits = (codes & SIGN - 1) << 10 - CODING.fraction | (codes & SIGN) << 16 - CODING.bits
        levels = bits.to(tl.float16, bitcast=True) * (256.0 if CODING.bits == 8 else 32768.0)
    elif CODING.table != 0:
        word = tl.full(codes.shape, CODING.table % 2**32, tl.uint32)
        for quarter in tl.static_range(1, 2**CODING.bits // 4):
            word = tl.where(
                codes >= 4 * quarter, tl.full((), CODING.table // 2 ** (32 * quarter) % 2**32, tl.uint32), word
            )
        levels = (word >> (codes & 3) * 8).to(tl.int8).to(tl.float16)
    else:
        # 0x6400 + n is the float16 1024 + n, and far cheaper to make than by converting n.
        levels = (codes | 0x6400).to(tl.float16, bitcast=True) - (1024 + CODING.zero)
    return levels


@triton.jit
def weights_at(
    fields: Fields,
    band: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    steps: tl.tensor,
    CODING: tl.constexpr,
    INPUTS: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """[outputs, INPUTS] weights from the input `start` on. `band`, an int64, and `row` within it are [outputs, 1]."""
    WIDTH: tl.constexpr = CODING.width
    OUTPUTS: tl.constexpr = row.shape[0]
    line = band * steps * _BAND + row
    part = start // INPUTS // (WIDTH // INPUTS) * (_BAND * WIDTH // INPUTS) + start // INPUTS % (WIDTH // INPUTS)
    LOW: tl.constexpr = 8 if CODING.bits % 8 == 0 else 2 if CODING.bits < 4 else 4
    SIZE: tl.constexpr = INPUTS * LOW // 8
    weights = tl.load(fields.body + line * (WIDTH // INPUTS * SIZE) + (part * SIZE + tl.arange(0, SIZE))[None, :])
    if CODING.bits != 0:
        codes = weights.to(tl.uint16)
        if LOW <= 4:
            codes = tl.join(codes & 15, codes >> 4).reshape(OUTPUTS, 2 * SIZE)
        if LOW == 2:
            codes = tl.join(codes & 3, codes >> 2).reshape(OUTPUTS, INPUTS)
        if fields.high is not None:
            MORE: tl.constexpr = CODING.bits - LOW
            WORDS: tl.constexpr = INPUTS * MORE // 32
            words = tl.load(fields.high + line * (WIDTH * MORE // 32) + (part * WORDS + tl.arange(0, WORDS))[None, :])
            high = words[:, :, None] >> tl.arange(0, 32 // MORE)[None, None, :] * MORE & (1 << MORE) - 1
            codes |= high.to(tl.uint16).reshape(OUTPUTS, INPUTS) << LOW
        RUN: tl.constexpr = min(CODING.run, INPUTS)
        levels = _levels(codes, CODING).reshape(OUTPUTS, INPUTS // RUN, RUN)
        column, block = start + tl.arange(0, INPUTS // RUN)[None, :] * RUN, band
        if CODING.block != 0:
            block = band * ((steps * WIDTH + CODING.block - 1) // CODING.block) + column // CODING.block
        if fields.zero_points is not None:
            levels -= (_bits(fields.zero_points, block, row, 8) & 255).to(tl.float16)[:, :, None]
        scale = _scale(fields.scales, block, row, CODING.scale_type)
        if CODING.group != 0:
            group = band * (steps * WIDTH // CODING.group) + column // CODING.group
            integers = _bits(fields.group_scales, group, row, 8)
            NIBBLES: tl.constexpr = fields.minimums is not None and fields.group_minimums is None
            scale = scale.to(tl.float32) * (integers & 15 if NIBBLES else integers.to(tl.int8)).to(tl.float32)
        if tl.float16 != TYPE or fields.minimums is not None:
            scale = scale.to(tl.float32)  # or the weight would be rounded twice
        weights = levels * scale[:, :, None]
        if fields.minimums is not None:
            minimum = _scale(fields.minimums, block, row, CODING.scale_type).to(tl.float32)
            if fields.group_minimums is not None:
                minimum *= _bits(fields.group_minimums, group, row, 8).to(tl.int8).to(tl.float32)
            elif CODING.group != 0:
                minimum *= (integers >> 4 & 15).to(tl.float32)
            weights -= minimum[:, :, None]
        weights = weights.reshape(OUTPUTS, INPUTS)
    return weights.to(TYPE)


@triton.jit(do_not_specialize=["which", "count", "first", "rows", "steps"])
def _look_up(
    fields: Fields,
    order: tl.tensor,
    which: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    first: tl.int32,
    rows: tl.int32,
    inputs: tl.int32,
    steps: tl.int32,
    CODING: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    place, start = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * CODING.width
    row = tl.load(which + place, place < count, other=-1).to(tl.int64) - first
    own = (row >= 0) & (row < rows)
    row = tl.where(own, row, 0)
    weights = weights_at(
        fields, row // _BAND, (row % _BAND).to(tl.int32), start, steps, CODING, CODING.width, tl.float32
    )
    column = start + tl.arange(0, CODING.width)[None, :]
    inside = column < inputs
    if order is not None:
        column = tl.load(order + column, inside, other=0)
    tl.store(out + place * inputs + column, weights, own & inside)


def look_up(piece: Piece, first: int, which: Tensor, out: Tensor) -> None:
    """Write those of these rows into `out` that the piece has, if its own begin with the number `first`."""
    _look_up[triton.cdiv(len(which), _LOOKED_UP), piece.steps](
        *(piece.fields, piece.order, which, out, len(which), first, piece.rows, out.shape[1], piece.steps),
        *(piece.coding, _LOOKED_UP),
        enable_fp_fusion=False,
    )
