"""A matrix in the GPU's memory: one piece, or several where a checkpoint gave its parts different formats."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from forerun.errors import ModelError
from forerun.ops.blocks import DAMAGED, MatrixPart, QuantizedMatrix, alike, concatenated, runs
from forerun.ops.cuda.pieces import Fields, Piece, lay_out, look_up
from forerun.ops.cuda.tiles import TILES, Tile
from forerun.ops.quantize import to_blocks
from forerun.ops.types import BAND, Activation, Linear, Storage, is_gated, step_inputs

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Matrix(Linear):
    """The rows of a gate and of its up projection alternate in the bias, and in a piece that is the only one."""

    pieces: tuple[Piece, ...]
    bias: Tensor | None
    experts: int = 0
    tiles: tuple[Tile, ...] = TILES[:1]
    """Those that its products may take."""

    @property
    def operand(self) -> torch.dtype:
        """The type in which weights and activations are multiplied. Sums are float32."""
        return operand_type(self.storage)

    @property
    def height(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def rows(self, which: Tensor) -> Tensor:
        first, *others = self.pieces
        if not others and not first.coding.bits:
            return first.fields.body[which // BAND, :, which % BAND].flatten(1)[:, : self.inputs].float().contiguous()
        out, start = which.new_empty((len(which), self.inputs), dtype=torch.float32), 0
        for piece in self.pieces:
            look_up(piece, start, which.contiguous(), out)
            start += piece.rows
        return out


def as_matrix(weights: Linear) -> Matrix:
    assert isinstance(weights, Matrix), "another back end packed this matrix"
    return weights


def operand_type(storage: Storage) -> torch.dtype:
    return torch.float16 if storage in ("int8", "int4") else getattr(torch, storage)


def pack(
    parts: Sequence[MatrixPart], storage: Storage, bias: Tensor | None, activation: Activation, device: torch.device
) -> Matrix:
    rows, inputs, gated = sum(map(len, parts)), parts[0].shape[1], is_gated(activation)
    if any(isinstance(part, QuantizedMatrix) and part.is_damaged for part in parts):
        raise ModelError(DAMAGED)
    alternating = torch.arange(rows, device=device).view(2, -1).T.flatten() if gated else slice(None)
    whole = all(alike(parts[0], part) for part in parts[1:])

    def piece(run: Sequence[MatrixPart]) -> Piece:
        joined = concatenated(run, device)[alternating if whole else slice(None)]
        if isinstance(joined, Tensor):
            joined = to_blocks(joined, storage) if storage in ("int8", "int4") else joined.to(operand_type(storage))
        return lay_out(joined, step_inputs(storage))

    pieces = tuple(map(piece, [parts] if whole else runs(parts, rows // 2 if gated else 0)))
    if bias is not None:
        bias = functional.pad(bias.to(device, torch.float32, copy=True)[alternating], (0, -rows % BAND))
    nbytes = sum(piece.nbytes for piece in pieces)
    return Matrix(inputs, rows // 2 if gated else rows, activation, storage, nbytes, pieces, bias)


def stack(experts: Sequence[Matrix]) -> Matrix:
    if len({tuple((piece.rows, *piece.kind) for piece in expert.pieces) for expert in experts}) > 1:
        logger.warning("A layer's experts differ in format, so they are widened, beyond the memory that was planned.")
        experts = [_widened(expert) for expert in experts]

    def stacked(tensors: Sequence[Tensor | None]) -> Tensor | None:
        present = [tensor for tensor in tensors if tensor is not None]
        return torch.stack(present) if present else None

    def piece(own: Sequence[Piece]) -> Piece:
        fields = Fields._make(map(stacked, zip(*(each.fields for each in own), strict=True)))
        return replace(own[0], fields=fields, order=stacked([each.order for each in own]))

    return replace(
        experts[0],
        nbytes=sum(expert.nbytes for expert in experts),
        pieces=tuple(map(piece, zip(*(expert.pieces for expert in experts), strict=True))),
        bias=stacked([expert.bias for expert in experts]),
        experts=len(experts),
    )


def _widened(matrix: Matrix) -> Matrix:
    which = torch.arange(matrix.height, device=matrix.pieces[0].fields.body.device)
    if is_gated(matrix.activation) and len(matrix.pieces) > 1:
        which = which.view(2, -1).T.flatten()
    piece = lay_out(matrix.rows(which).to(matrix.operand), step_inputs(matrix.storage))
    return replace(matrix, nbytes=piece.nbytes, pieces=(piece,))
