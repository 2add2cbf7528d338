"""A matrix that a checkpoint holds already quantized, in one form that covers the formats in use.

    weight = scale * group_scale * (level - zero_point) - minimum * group_minimum

A block is a run of one row's inputs with a float scale, and a group is a run within it with an integer scale. A term
that a format lacks drops out.

    Q8_0      BlockFormat(8, 32, zero=128)                          the signed bytes with their top bit flipped
    Q4_0      BlockFormat(4, 32, zero=8)                            Q5_0 has 5 bits and zero=16
    Q4_1      BlockFormat(4, 32, offset="minimum")                  the file's m, negated; Q5_1 has 5 bits
    Q2_K      BlockFormat(2, 256, group=16, offset="minimum")
    Q4_K      BlockFormat(4, 256, group=32, offset="minimum")       Q5_K has 5 bits
    Q6_K      BlockFormat(6, 256, group=16, zero=32)                Q3_K has 3 bits and zero=4
    IQ4_NL    BlockFormat(4, 32, table=...)                         IQ3 and IQ4_XS have blocks of 256 and group=32
    IQ1, IQ2  BlockFormat(3, 256, group=16, table=...)
    MXFP4     BlockFormat(4, 32, table=..., scale_type="bfloat16")  E2M1 doubled, with the scales halved
    AWQ       BlockFormat(4, 128, offset="zero_point")              also GPTQ and compressed-tensors
    FP8       BlockFormat(8, 128, fp8=True, scale_type="float32")   a scale that rows share is repeated for each
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from forerun.ops.types import QUANTIZATION_GROUP

E2M1_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""MXFP4's four-bit floats, doubled to make them whole numbers."""

DAMAGED = (
    "The model has a quantized weight whose scale is out of range, or which is not a number. "
    "Its file may be damaged: fetch or quantize it again."
)

_ROWS_AT_ONCE = 1024  # bounds the float32 copies


@dataclass(frozen=True)
class BlockFormat:
    """Known from a checkpoint's header, before any weight is read."""

    bits: Literal[2, 3, 4, 5, 6, 8]
    block: int
    """A multiple of 32, or else at least a row's length. A row's last block may be short."""
    group: Literal[0, 16, 32] = 0
    """0 if there are no groups."""
    zero: int = 0
    """A code's level is the code minus this, unless there is a table or `fp8`."""
    table: tuple[int, ...] | None = None
    """The level of each code of 3 or 4 bits, from -127 to 127."""
    fp8: bool = False
    """Codes are the bits of E4M3 floats."""
    offset: Literal["none", "minimum", "zero_point"] = "none"
    scale_type: Literal["float16", "bfloat16", "float32"] = "float16"
    """Of scales and minimums."""

    @property
    def group_bits(self) -> int:
        """Of a group's scale and of its minimum. Without minimums, the scale is a signed byte."""
        return 8 if self.offset != "minimum" else 4 if self.bits == 2 else 6

    @property
    def weight_bytes(self) -> float:
        """Memory for one weight with its share of the scales, on the CPU back end."""
        scale = 4 if self.scale_type == "float32" else 2
        per_block = scale + {"none": 0, "minimum": scale, "zero_point": 1}[self.offset]
        if self.group and self.offset == "minimum":
            per_block += 2 * self.group_bits * 256 // self.group // 8  # a shorter block takes as many
        elif self.group:
            per_block += self.block // self.group
        return self.bits / 8 + per_block / self.block

    def row_bytes(self, inputs: int) -> float:
        """Memory for a row's codes, without gaps between them, and for its scales, in whole bytes for each group."""
        scale, minimums = 4 if self.scale_type == "float32" else 2, self.offset == "minimum"
        per_block = scale * (1 + minimums) + (self.offset == "zero_point")
        per_group = -(-self.group_bits * (1 + minimums) // 8)
        groups = -(-inputs // self.group) * per_group if self.group else 0
        return inputs * self.bits / 8 + -(-inputs // self.block) * per_block + groups


ROUNDED = {"int8": BlockFormat(8, QUANTIZATION_GROUP, zero=128), "int4": BlockFormat(4, QUANTIZATION_GROUP, zero=8)}
"""The formats to which `quantization` rounds floats."""


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """Tensors on the host, each with a row for each output. They may be views with any strides."""

    format: BlockFormat
    codes: Tensor
    """uint8 [outputs, inputs], one to a byte, below 2 ** bits."""
    scales: Tensor
    """[outputs, blocks], of the format's `scale_type`."""
    minimums: Tensor | None = None
    """As `scales`."""
    zero_points: Tensor | None = None
    """uint8 [outputs, blocks]."""
    group_scales: Tensor | None = None
    """int8 [outputs, groups]. With minimums, these and the next are unsigned, and of the format's `group_bits`."""
    group_minimums: Tensor | None = None
    """int8 [outputs, groups], if the format has both groups and minimums."""
    order: Tensor | None = None
    """int64 [inputs]: column i of the tensors above belongs to input `order[i]`. GPTQ's `desc_act` scatters a block."""

    def __post_init__(self) -> None:
        form, (outputs, inputs) = self.format, self.codes.shape
        if form.block % QUANTIZATION_GROUP and form.block < inputs:
            raise ValueError(f"A block of {form.block} weights is not a multiple of {QUANTIZATION_GROUP}.")
        floats, minimums = getattr(torch, form.scale_type), form.offset == "minimum"
        expected = {
            "codes": (torch.uint8, 1),
            "scales": (floats, form.block),
            "minimums": (floats, form.block if minimums else 0),
            "zero_points": (torch.uint8, form.block if form.offset == "zero_point" else 0),
            "group_scales": (torch.int8, form.group),
            "group_minimums": (torch.int8, form.group if minimums else 0),
        }
        for name, (dtype, run) in expected.items():
            tensor = getattr(self, name)
            wanted = (dtype, (outputs, -(-inputs // run))) if run else None
            if (None if tensor is None else (tensor.dtype, tensor.shape)) != wanted:
                raise ValueError(f"The {name} of a matrix in {form} should be {wanted}.")

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        """Once packed."""
        return round(self.codes.numel() * self.format.weight_bytes)

    @property
    def is_damaged(self) -> bool:
        """Whether some weight is infinite or not a number."""
        finite = all(each.isfinite().all() for each in (self.scales, self.minimums) if each is not None)
        return not finite or (self.format.fp8 and bool((self.codes & 127 == 127).any()))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedMatrix":
        """A range of rows, or the rows with these numbers."""
        return self._with_each(lambda tensor: tensor[rows])

    def columns(self, start: int, stop: int) -> "QuantizedMatrix":
        """`start` is a multiple of 32. If it lies within a block, the result has shorter blocks that repeat a scale."""
        form = self.format
        if (start, stop) == (0, self.shape[1]):
            return self
        if not self.can_cut(start):
            raise ValueError(f"A quantized matrix cannot be cut at column {start}.")
        whole_row = form.block >= self.shape[1]
        block = form.block if whole_row else math.gcd(form.block, start)
        owners = torch.arange(start, stop, block) // form.block

        def of_blocks(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor[:, owners]

        def of_groups(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor[:, start // form.group : -(-stop // form.group)]

        return QuantizedMatrix(
            replace(form, block=block),
            self.codes[:, start:stop],
            self.scales[:, owners],
            of_blocks(self.minimums),
            of_blocks(self.zero_points),
            of_groups(self.group_scales),
            of_groups(self.group_minimums),
        )

    def can_cut(self, column: int) -> bool:
        return self.order is None and column % QUANTIZATION_GROUP == 0

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """[outputs, inputs]. In float32 these are the values that the format's own library gives."""
        result = torch.empty(self.shape, dtype=dtype, device=self.codes.device)
        inputs = slice(None) if self.order is None else self.order
        for start in range(0, len(self), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            result[rows, inputs] = self[rows]._values().to(dtype)
        return result

    def copy(self, device: torch.device) -> "QuantizedMatrix":
        order = None if self.order is None else self.order.to(device, copy=True)
        return replace(self._with_each(lambda tensor: tensor.to(device, copy=True)), order=order)

    def _with_each(self, change: Callable[[Tensor], Tensor]) -> "QuantizedMatrix":
        optional = self.minimums, self.zero_points, self.group_scales, self.group_minimums
        minimums, zero_points, group_scales, group_minimums = (
            None if tensor is None else change(tensor) for tensor in optional
        )
        codes, scales = change(self.codes), change(self.scales)
        return QuantizedMatrix(
            self.format, codes, scales, minimums, zero_points, group_scales, group_minimums, self.order
        )

    def _values(self) -> Tensor:
        form, inputs = self.format, self.shape[1]

        def spread(of_blocks: Tensor, of_groups: Tensor | None = None) -> Tensor:
            each = of_blocks.float().repeat_interleave(min(form.block, inputs), dim=1)[:, :inputs]
            return each if of_groups is None else each * of_groups.repeat_interleave(form.group, dim=1)[:, :inputs]

        if form.fp8:
            levels = self.codes.view(torch.float8_e4m3fn).float()
        elif form.table:
            levels = torch.tensor(form.table, dtype=torch.float32, device=self.codes.device)[self.codes.int()]
        else:
            levels = self.codes.float() - form.zero
        if self.zero_points is not None:
            levels -= spread(self.zero_points)
        values = spread(self.scales, self.group_scales) * levels
        return values if self.minimums is None else values - spread(self.minimums, self.group_minimums)


MatrixPart = Tensor | QuantizedMatrix
"""Consecutive rows of a matrix."""


def widened(parts: Sequence[MatrixPart], dtype: torch.dtype) -> list[Tensor]:
    return [part.dequantize(dtype) if isinstance(part, QuantizedMatrix) else part for part in parts]


def alike(one: MatrixPart, other: MatrixPart) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor)
    if one.order is None or other.order is None:
        return one.format == other.format and one.order is other.order
    return one.format == other.format and torch.equal(one.order, other.order)


def runs(parts: Sequence[MatrixPart], border: int) -> list[list[MatrixPart]]:
    """Consecutive parts that are alike. A run also ends before the row `border`."""
    found: list[list[MatrixPart]] = []
    start = 0
    for whole in parts:
        cut = max(border - start, 0)
        for part in filter(len, (whole[:cut], whole[cut:])):
            if not found or start == border or not alike(found[-1][-1], part):
                found.append([])
            found[-1].append(part)
            start += len(part)
    return found


def concatenated(parts: Sequence[MatrixPart], device: torch.device) -> MatrixPart:
    """A copy on `device` of parts that are alike."""
    quantized = [part for part in parts if isinstance(part, QuantizedMatrix)]
    if not quantized:
        return torch.cat([part.to(device) for part in widened(parts, torch.float32)])
    first = quantized[0]
    names = [name for name, field in vars(first).items() if isinstance(field, Tensor) and name != "order"]
    fields = {name: torch.cat([getattr(part, name).to(device) for part in quantized]) for name in names}
    return QuantizedMatrix(first.format, **fields, order=None if first.order is None else first.order.to(device))
