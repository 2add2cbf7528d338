"""The tiles in which a product can be computed, and which one a pass takes.

Every tile sums an output in the same order. The weights are always the tensor cores' first operand, and a tile always
has a multiple of 64 outputs and 4 or 8 warps, so Triton gives all of them the same kind of instruction: mma, wgmma or
tcgen05. Each of those takes 16 inputs at a time, and a tile chains them in ascending order.
"""

from collections.abc import Sequence
from typing import NamedTuple

from triton import cdiv

_ENOUGH_PROGRAMS = 96  # to keep most multiprocessors of a large GPU busy
_LEAST_FILL = 2 / 3  # of the rows that are computed


class Tile(NamedTuple):
    """What one program computes."""

    rows: int
    outputs: int
    inputs: int
    """That one step of its loop takes."""
    warps: int
    stages: int
    sums_splits: bool
    """Whether it takes all splits of the inputs in turn. Otherwise each split has programs of its own."""

    def __str__(self) -> str:
        return f"{self.rows}x{self.outputs}"


TILES = (
    Tile(32, 64, 128, warps=4, stages=3, sums_splits=False),
    Tile(64, 64, 64, warps=4, stages=4, sums_splits=False),
    Tile(128, 128, 64, warps=8, stages=3, sums_splits=True),
    Tile(256, 128, 32, warps=8, stages=4, sums_splits=True),
)
"""The first defines a row's bits, and serves decoding, trees and all of float32. The second is for small batches and
narrow matrices, the third for prompts and large batches, and the last for their gate and up projections."""


def choose_tile(tiles: Sequence[Tile], rows: int, outputs: int) -> Tile:
    """The largest that these rows fill, unless it would leave much of the GPU idle."""
    for tile in reversed(tiles[1:]):
        down, across = cdiv(rows, tile.rows), cdiv(outputs, tile.outputs)
        if rows >= _LEAST_FILL * down * tile.rows and (not tile.sums_splits or down * across >= _ENOUGH_PROGRAMS):
            return tile
    return tiles[0]
