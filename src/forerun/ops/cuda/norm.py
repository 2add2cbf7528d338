"""Normalizes rows, or the heads in them, and takes their dot products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.elementwise import narrowed

_ELEMENTS = 2048  # for one program, unless a row is longer


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean_squares: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    runs: tl.int32,
    size: tl.int32,
    stride: tl.int32,
    mean_stride: tl.int32,
    eps: tl.float32,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row has `runs` runs of `size` columns."""
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    row, column = run // runs, tl.arange(0, COLUMNS)[None, :]
    inside = column < size
    mask = (row < rows) & inside
    x = tl.load(source + row * stride + run % runs * size + column, mask, other=0.0)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / size, 0.0)
    if mean_squares is None:
        mean_square = tl.sum(x * x, 1, keep_dims=True) / size
    else:
        mean_square = tl.load(mean_squares + row * mean_stride, row < rows, other=0.0)
    x *= tl.rsqrt(mean_square + eps)
    if weight is not None:
        x *= tl.load(weight + column, inside, other=0.0)
    if bias is not None:
        x += tl.load(bias + column, inside, other=0.0)
    tl.store(out + run * size + column, narrowed(x, out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def _dot(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    first_stride: tl.int32,
    second_stride: tl.int32,
    scale: tl.float32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < width)
    x = tl.load(first + row * first_stride + column, mask, other=0.0)
    y = tl.load(second + row * second_stride + column, mask, other=0.0)
    tl.store(out + row, tl.sum(x * y, 1, keep_dims=True) * scale, row < rows)


def normalize(
    x: Tensor,
    size: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mean_square: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    rows, width = x.shape
    together, columns = _tile(size)
    out = x.new_empty((rows, width), dtype=dtype)
    _normalize[(triton.cdiv(rows * (width // size), together),)](
        *(x, weight, bias, mean_square, out, rows, width // size, size, x.stride(0)),
        *(0 if mean_square is None else mean_square.stride(0), float(eps), together, columns),
        num_warps=8,
        enable_fp_fusion=False,
    )
    return out


def dot(x: Tensor, y: Tensor, scale: float) -> Tensor:
    rows, width = x.shape
    together, columns = _tile(width)
    out = x.new_empty((rows, 1))
    _dot[(triton.cdiv(rows, together),)](
        *(x, y, out, rows, width, x.stride(0), y.stride(0), float(scale), together, columns),
        num_warps=8,
        enable_fp_fusion=False,
    )
    return out


def _tile(width: int) -> tuple[int, int]:
    columns = triton.next_power_of_2(width)
    return max(_ELEMENTS // columns, 1), columns
