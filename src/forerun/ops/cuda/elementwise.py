"""Functions of single elements, and the rounding of a value to the type in which it will be multiplied."""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.operations import Function

_ELEMENTS = 2048  # for one program


@triton.jit
def narrowed(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float16 saturates, because a quantized bfloat16 model is multiplied in it too. NaN stays NaN."""
    if dtype == tl.float16:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    return x.to(dtype)


@triton.jit
def applied(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif FUNCTION == "silu":
        x = x / (1 + tl.exp(-x))
    elif FUNCTION == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))  # (1 + tanh(z)) / 2 is sigmoid(2z)
    elif FUNCTION == "tanh":
        square = x * x  # near 0 the difference below would cancel, and the series is exact enough
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        x = tl.where(square < 0.0625, series, 1 - 2 / (1 + tl.exp(2 * x)))
    elif FUNCTION == "signed_sqrt":
        root = tl.sqrt(tl.maximum(tl.abs(x), 1e-6))
        x = tl.where(x > 0, root, tl.where(x < 0, -root, x))
    return x


@triton.jit(do_not_specialize=["rows"])
def _elementwise(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    first_stride: tl.int32,
    second_stride: tl.int32,
    scale: tl.float32,
    RUN: tl.constexpr,
    FUNCTION: tl.constexpr,
    OPERATOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < width)
    y = applied(tl.load(first + row * first_stride + column, mask, other=0.0), FUNCTION) * scale
    if second is not None:
        other = tl.load(second + row * second_stride + column // RUN, mask, other=0.0)
        y = y + other if OPERATOR == "add" else y * other
    tl.store(out + row * width + column, narrowed(y, out.dtype.element_ty), mask)


def elementwise(
    x: Tensor,
    dtype: torch.dtype,
    function: Function = "identity",
    scale: float = 1.0,
    operator: Literal["add", "multiply"] = "multiply",
    second: Tensor | None = None,
) -> Tensor:
    """function(x) * scale, combined with `second`, each of whose columns goes with an equal run of x's."""
    rows, width = x.shape
    columns = min(triton.next_power_of_2(width), _ELEMENTS)
    together = _ELEMENTS // columns
    second_stride = 0 if second is None or second.ndim == 1 else second.stride(0)
    run = 1 if second is None else width // second.shape[-1]
    out = x.new_empty((rows, width), dtype=dtype)
    _elementwise[triton.cdiv(rows, together), triton.cdiv(width, columns)](
        *(x, second, out, rows, width, x.stride(0), second_stride, float(scale)),
        *(run, function, operator, together, columns),
        num_warps=8,
        enable_fp_fusion=False,
    )
    return out


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as an operand of a product: in `dtype`, with nothing between its rows."""
    return x if x.dtype == dtype and x.stride(0) == x.shape[1] else elementwise(x, dtype)
