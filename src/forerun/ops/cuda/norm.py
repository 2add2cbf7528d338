"""Normalizes rows and rounds them to the type in which they will be multiplied."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.types import Norm

_ELEMENTS = 2048  # for one program, unless a row that it must normalize is longer


@triton.jit
def narrowed(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float16 saturates, because a quantized bfloat16 model is multiplied in it too. NaN stays NaN."""
    if dtype == tl.float16:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    return x.to(dtype)


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    eps: tl.float32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = column < width
    mask, offset = (row < rows) & inside, row * width + column
    x = tl.load(source + offset, mask, other=0.0)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / width, 0.0)
    if weight is not None:
        x = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps) * tl.load(weight + column, inside, other=0.0)
    if bias is not None:
        x += tl.load(bias + column, inside, other=0.0)
    tl.store(out + offset, narrowed(x, out.dtype.element_ty), mask)


def normalize(x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    # Triton compiles other code for a pointer that is not a multiple of 16 bytes, and that may sum in another order.
    if not x.is_contiguous() or x.storage_offset() * x.itemsize % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    if norm is None and x.dtype == dtype:
        return x
    rows, width = x.shape
    columns = triton.next_power_of_2(width) if norm else min(triton.next_power_of_2(width), _ELEMENTS)
    together = max(_ELEMENTS // columns, 1)
    weight, bias, eps = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
    out = torch.empty_like(x, dtype=dtype)
    _normalize[triton.cdiv(rows, together), triton.cdiv(width, columns)](
        x, weight, bias, out, rows, width, eps, together, columns, num_warps=8, enable_fp_fusion=False
    )
    return out
