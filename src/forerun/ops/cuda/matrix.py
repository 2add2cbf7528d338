"""How a matrix lies in the GPU's memory: in tiles, in the order in which they are read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from forerun.ops.quantize import dequantize, quantize
from forerun.ops.types import QUANTIZATION_GROUP, Activation, Linear, Storage, is_gated

TILE_OUTPUTS = 64


@dataclass(frozen=True, eq=False)
class Matrix(Linear):
    """Padded with zeros to whole tiles. The rows of a gate and of its up projection alternate.

    In a stack, each tensor has the experts for a further, first axis.
    """

    values: Tensor
    """[tiles of outputs, tiles of inputs, TILE_OUTPUTS, a tile's inputs], which for int4 are two to a byte."""
    scales: Tensor | None
    """As `values`, with an entry for each group."""
    bias: Tensor | None

    @property
    def operand(self) -> torch.dtype:
        """The type in which weights and activations are multiplied. Sums are float32."""
        return self.values.dtype if self.scales is None else torch.float16

    def rows(self, which: Tensor) -> Tensor:
        tile, row = which // TILE_OUTPUTS, which % TILE_OUTPUTS
        values = self.values[tile, :, row].flatten(1)
        if self.scales is not None:
            values = dequantize(values, self.scales[tile, :, row].flatten(1), self.storage)
        return values[:, : self.inputs].float().contiguous()


def as_matrix(weights: Linear) -> Matrix:
    assert isinstance(weights, Matrix), "another back end packed this matrix"
    return weights


def tile_inputs(storage: Storage) -> int:
    """float32 does without tensor cores, so its operands have to fit in registers."""
    return 32 if storage == "float32" else 128


def pack(
    parts: Sequence[Tensor], storage: Storage, bias: Tensor | None, activation: Activation, device: torch.device
) -> Matrix:
    def arranged(rows: Tensor) -> Tensor:
        return torch.stack(rows.chunk(2), dim=1).flatten(0, 1) if is_gated(activation) else rows

    matrix = arranged(torch.cat([part.to(device) for part in parts]))
    rows, inputs = matrix.shape
    width = tile_inputs(storage)
    if storage in ("int8", "int4"):
        values, scales = quantize(matrix, storage)
        values, scales = (
            _tiled(values, width // 2 if storage == "int4" else width),
            _tiled(scales, width // QUANTIZATION_GROUP),
        )
    else:
        values, scales = _tiled(matrix.to(getattr(torch, storage)), width), None
    if bias is not None:
        bias = functional.pad(arranged(bias.to(device, torch.float32, copy=True)), (0, -rows % TILE_OUTPUTS))
    outputs = rows // 2 if is_gated(activation) else rows
    nbytes = values.nbytes + (0 if scales is None else scales.nbytes)
    return Matrix(inputs, outputs, activation, storage, nbytes, values, scales, bias)


def stack(experts: Sequence[Matrix]) -> Matrix:
    def stacked(tensors: list[Tensor | None]) -> Tensor | None:
        present = [tensor for tensor in tensors if tensor is not None]
        return torch.stack(present) if present else None

    return replace(
        experts[0],
        nbytes=sum(expert.nbytes for expert in experts),
        values=torch.stack([expert.values for expert in experts]),
        scales=stacked([expert.scales for expert in experts]),
        bias=stacked([expert.bias for expert in experts]),
    )


def _tiled(matrix: Tensor, width: int) -> Tensor:
    rows, columns = matrix.shape
    if rows % TILE_OUTPUTS or columns % width:
        matrix = functional.pad(matrix, (0, -columns % width, 0, -rows % TILE_OUTPUTS))
    return matrix.reshape(cdiv(rows, TILE_OUTPUTS), TILE_OUTPUTS, -1, width).transpose(1, 2).contiguous()
