"""Symmetric quantization in groups, for the back ends that keep their weights in tensors."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.blocks import ROUNDED, QuantizedMatrix
from forerun.ops.types import QUANTIZATION_GROUP, Storage

_ROWS_AT_ONCE = 1024  # bounds the float32 copy


def to_blocks(matrix: Tensor, storage: Storage) -> QuantizedMatrix:
    """In the format `ROUNDED[storage]`."""
    codes, scales = zip(*(_quantize_rows(rows, storage) for rows in matrix.split(_ROWS_AT_ONCE)), strict=True)
    return QuantizedMatrix(ROUNDED[storage], torch.cat(codes)[:, : matrix.shape[1]], torch.cat(scales))


def _quantize_rows(rows: Tensor, storage: Storage) -> tuple[Tensor, Tensor]:
    padded = functional.pad(rows.float(), (0, -rows.shape[1] % QUANTIZATION_GROUP))
    groups = padded.unflatten(1, (-1, QUANTIZATION_GROUP))
    extreme = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    scales = (extreme.abs() / 127 if storage == "int8" else extreme / -8).half()
    steps = (groups / scales).nan_to_num(0, 0, 0).round().flatten(1)
    levels = steps.clamp(-127, 127) if storage == "int8" else steps.clamp(-8, 7)
    return (levels + ROUNDED[storage].zero).to(torch.uint8), scales[..., 0]
