"""Lets a product take only the tiles that give the smallest one's bits on the card in hand.

NVIDIA does not say how a tensor core rounds, so this is tried: once for each kind of product, with the first real
matrix of that kind and the very kernels that passes will launch. A tile that does not fit the card's shared memory is
left out too.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from forerun.ops import operations as op
from forerun.ops.cuda.experts import mix_experts
from forerun.ops.cuda.fusion import Fusion
from forerun.ops.cuda.matrix import Matrix, as_matrix
from forerun.ops.cuda.multiply import multiply, possible_tiles
from forerun.ops.cuda.tiles import TILES, Tile
from forerun.ops.parameters import Parameters
from forerun.ops.program import Program

logger = logging.getLogger(__name__)

_ROWS = TILES[-1].rows + 3  # so that every place in every tile is tried


class Agreement:
    def __init__(self, device: torch.device, compares: bool) -> None:
        """Without `compares`, all tiles are taken to agree."""
        self._device, self._compares = device, compares
        self._agreeing: dict[object, tuple[Tile, ...]] = {}
        self.faults: dict[Tile, str | None] = {}
        """For each tile that was tried, why some product cannot take it."""

    def with_tiles(self, program: Program, parameters: Parameters, fusion: Fusion) -> Parameters:
        matrices, seen = dict(parameters.matrices), set()
        for operation in program.operations:
            if isinstance(operation, op.MatMul | op.Experts):
                names = [operation.matrix] if isinstance(operation, op.MatMul) else [operation.up, operation.down]
                own = [as_matrix(matrices[name]) for name in names]
                dtype = fusion.dtypes.get(operation.out, torch.float32)
                tiles = self._tiles(own, operation.residual is not None, dtype)
                for name, matrix in zip(names, own, strict=True):
                    kept = tuple(tile for tile in tiles if name not in seen or tile in matrix.tiles)
                    matrices[name] = replace(matrix, tiles=kept)
                seen.update(names)
        return replace(parameters, matrices=matrices)

    def _tiles(self, matrices: list[Matrix], residual: bool, dtype: torch.dtype) -> tuple[Tile, ...]:
        first, *others = possible = possible_tiles(matrices[0])
        if not others or not self._compares:
            return possible
        kind = (*map(_kind, matrices), residual, dtype)
        if kind not in self._agreeing:
            product = self._trial(matrices, residual, dtype)
            expected = product(first)
            self._agreeing[kind] = (first, *(tile for tile in others if self._agrees(tile, product, expected)))
        return self._agreeing[kind]

    def _trial(self, matrices: list[Matrix], residual: bool, dtype: torch.dtype) -> Callable[[Tile], Tensor]:
        generator, first = torch.Generator(self._device).manual_seed(0), matrices[0]
        random = partial(torch.randn, generator=generator, device=self._device)
        x = random(_ROWS, first.inputs).to(first.operand)
        added = random(_ROWS, matrices[-1].outputs) if residual else None
        if not first.experts:
            return partial(multiply, x, first, added, dtype)
        routing = x.new_tensor([0, first.experts - 1, 0.5, 0.5], dtype=torch.float32).repeat(_ROWS, 1)
        return partial(mix_experts, x, routing, first, matrices[1], added, dtype)

    def _agrees(self, tile: Tile, product: Callable[[Tile], Tensor], expected: Tensor) -> bool:
        level, fault = logging.WARNING, None
        try:
            if not torch.equal(product(tile).view(torch.uint8), expected.view(torch.uint8)):
                fault = f"it gives other bits than {TILES[0]}"
        except OutOfResources as error:
            level, fault = logging.DEBUG, f"the card has too little {error.name}"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever a compiler may raise
            fault = f"it raised {type(error).__name__}"
        if fault and not self.faults.get(tile):
            message = "Some products on %s do without the tile %s, since %s. Prompts are slower; the text is the same."
            logger.log(level, message, self._device, tile, fault)
        self.faults[tile] = self.faults.get(tile) or fault
        return fault is None


def _kind(matrix: Matrix) -> tuple[object, ...]:
    pieces = ((piece.rows, *piece.kind) for piece in matrix.pieces)
    return matrix.inputs, matrix.storage, matrix.activation, matrix.bias is None, *pieces
