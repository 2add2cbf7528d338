"""Where each row of a pass finds its keys. It is worked out on the device, once for all the layers of a kind.

A row's keys fall in two parts, at a boundary that depends on its position alone. The far keys lie so far back that
they are text whatever tree the row hangs in, so rows read them together. The near keys may be the row's ancestors,
and it gathers them by position. A node of a tree thus sums exactly what plain decoding would, in the same order.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.ops.state import KeyValues
from forerun.ops.types import Batch
from forerun.paging.layout import PAGE_SLOTS

MASK_BITS = 63
FAR_BLOCK = 64
"""Far keys are read in blocks of this many positions. A boundary is a multiple of it."""
NEAR_KEYS = 128
"""At least MASK_BITS + FAR_BLOCK."""


@dataclass(frozen=True, eq=False)
class Reach:
    """All int64. A place is where head 0 of a slot lies in one layer of the cache, counted in heads."""

    table: Tensor
    """The batch's page table for this kind of layer."""
    sequences: Tensor
    """[rows]: the sequence of each row."""
    own: Tensor
    """[rows]: the place of each row's own key."""
    lasts: Tensor
    """[rows]: the position of the last key that each row sees, which is usually its own."""
    boundaries: Tensor
    """[rows]: the position of each row's first near key."""
    near: Tensor
    """[rows, NEAR_KEYS]: the places of the near keys in order of position, then -1."""


@dataclass(frozen=True, eq=False)
class Tiles:
    """The rows that read their far keys together. Those of a tile belong to one sequence."""

    rows: int
    """The most that a tile has."""
    leaders: Tensor
    """int64 [rows of the pass]: the first row of each tile. The rest is unused."""
    number: Tensor
    """int64 [1]: how many tiles there are."""


def find_reach(batch: Batch, kind: KeyValues) -> Reach:
    """No shape here or in `find_tiles` depends on a value, so a graph can capture them."""
    table = batch.window_table if kind.window else batch.page_table
    device = batch.positions.device
    row = torch.arange(len(batch.positions), device=device)
    sequences = torch.searchsorted(batch.starts, row, right=True) - 1

    def places(slots: Tensor) -> Tensor:
        return table[sequences[:, None], slots // PAGE_SLOTS] * (kind.kv_heads * PAGE_SLOTS) + slots % PAGE_SLOTS

    ancestors = ((batch.masks[:, None] >> torch.arange(MASK_BITS, device=device)) & 1).cumsum(1)
    lasts = batch.prefixes + ancestors[:, -1] - 1
    boundaries = (lasts - (MASK_BITS - 1)).clamp(min=0) // FAR_BLOCK * FAR_BLOCK
    positions = boundaries[:, None] + torch.arange(NEAR_KEYS, device=device)
    prefixes, unseen = batch.prefixes[:, None], positions > lasts[:, None]
    in_tree = prefixes + torch.searchsorted(ancestors, positions - prefixes, right=True)
    slots = torch.where(positions < prefixes, positions, in_tree).masked_fill(unseen, 0)
    own = places(batch.slots[:, None]).flatten()
    return Reach(table, sequences, own, lasts, boundaries, places(slots).masked_fill(unseen, -1))


def find_tiles(batch: Batch, sequences: Tensor, rows: int) -> Tiles:
    row = torch.arange(len(sequences), device=sequences.device)
    so_far = ((row - batch.starts[sequences]) % rows == 0).cumsum(0)
    return Tiles(rows, torch.searchsorted(so_far, row, right=True), so_far[-1:])
