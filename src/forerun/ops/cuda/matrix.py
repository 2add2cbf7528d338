"""A matrix in the GPU's memory: one piece, or several where a checkpoint gave its parts different formats."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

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

_WEIGHTS_AT_ONCE = 1 << 23  # packing them takes about 100 MB, well within the slack that the memory budget leaves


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
    whole = all(alike(parts[0], part) for part in parts[1:])
    alike_runs = [parts] if whole else runs(parts, rows // 2 if gated else 0)
    pieces = tuple(_pack_by_bands(run, storage, gated and whole, device) for run in alike_runs)
    if bias is not None:
        bias = bias.to(device, torch.float32, copy=True)
        bias = functional.pad(bias[_alternating(rows, device)] if gated else bias, (0, -rows % BAND))
    nbytes = sum(piece.nbytes for piece in pieces)
    return Matrix(inputs, rows // 2 if gated else rows, activation, storage, nbytes, pieces, bias)


def _pack_by_bands(parts: Sequence[MatrixPart], storage: Storage, alternate: bool, device: torch.device) -> Piece:
    """Packing makes several copies of its rows, so only a few bands are on the device unpacked at any time."""
    rows, fields = sum(map(len, parts)), None
    at_once = max(_WEIGHTS_AT_ONCE // (BAND * parts[0].shape[1]), 1) * BAND
    for start in range(0, rows, at_once):
        stop = min(start + at_once, rows)
        if alternate:
            gates, ups = (_rows(parts, half + start // 2, half + stop // 2) for half in (0, rows // 2))
            some = concatenated(gates + ups, device)[_alternating(stop - start, device)]
        else:
            some = concatenated(_rows(parts, start, stop), device)
        if isinstance(some, Tensor):
            some = to_blocks(some, storage) if storage in ("int8", "int4") else some.to(operand_type(storage))
        piece = lay_out(some, step_inputs(storage))
        fields = fields or Fields._make(
            None if each is None else each.new_empty(-(-rows // BAND), *each.shape[1:]) for each in piece.fields
        )
        for whole, bands in zip(fields, piece.fields, strict=True):
            if whole is not None and bands is not None:
                whole[start // BAND :][: len(bands)] = bands
    assert fields
    return replace(piece, rows=rows, fields=fields)


def _rows(parts: Sequence[MatrixPart], start: int, stop: int) -> list[MatrixPart]:
    """These rows of the parts, taken end to end."""
    firsts = accumulate(map(len, parts), initial=0)
    slices = (part[max(start - first, 0) : max(stop - first, 0)] for part, first in zip(parts, firsts, strict=False))
    return [each for each in slices if len(each)]


def _alternating(rows: int, device: torch.device) -> Tensor:
    """The order that takes a row from each half in turn."""
    return torch.arange(rows, device=device).view(2, -1).T.flatten()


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
