"""Symmetric quantization in groups, for the back ends that keep their weights in tensors."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.blocks import ROUNDED, QuantizedMatrix
from forerun.ops.types import QUANTIZATION_GROUP, Storage

_ROWS_AT_ONCE = 1024  # bounds the float32 copy


def quantize(matrix: Tensor, storage: Storage) -> tuple[Tensor, Tensor]:
    """Values and float16 scales [outputs, groups]. int4 values are offset by 8, with even inputs in the low bits."""
    values, scales = zip(*(_quantize_rows(rows, storage) for rows in matrix.split(_ROWS_AT_ONCE)), strict=True)
    return torch.cat(values), torch.cat(scales)


def to_blocks(matrix: Tensor, storage: Storage) -> QuantizedMatrix:
    values, scales = quantize(matrix, storage)
    if storage == "int8":
        codes = values.view(torch.uint8) ^ 128
    else:
        codes = torch.stack([values & 15, values >> 4], 2).flatten(1)
    return QuantizedMatrix(ROUNDED[storage], codes[:, : matrix.shape[1]], scales)


def _quantize_rows(rows: Tensor, storage: Storage) -> tuple[Tensor, Tensor]:
    padded = functional.pad(rows.float(), (0, -rows.shape[1] % QUANTIZATION_GROUP))
    groups = padded.unflatten(1, (-1, QUANTIZATION_GROUP))
    extreme = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    scales = (extreme.abs() / 127 if storage == "int8" else extreme / -8).half()
    steps = (groups / scales).nan_to_num(0, 0, 0).round().flatten(1)
    if storage == "int8":
        return steps.clamp(-127, 127).to(torch.int8), scales[..., 0]
    nibbles = (steps.clamp(-8, 7) + 8).to(torch.uint8)
    return nibbles[:, 0::2] | (nibbles[:, 1::2] << 4), scales[..., 0]
