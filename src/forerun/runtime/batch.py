"""Lays out the rows of a pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.ops.transfer import upload
from forerun.ops.types import Batch
from forerun.step import StateSlots


class Guess(NamedTuple):
    """A row that hangs in a tree after the text."""

    token: int
    ancestry: int
    """Bit i is set if the i-th slot after the text holds this row or an ancestor of it. The highest is its own."""


class Segment(NamedTuple):
    """One sequence's rows in a pass: text that fills the slots from `start` on, then guesses."""

    pages: Sequence[int]
    start: int
    text: Sequence[int]
    guesses: Sequence[Guess] = ()
    window_pages: Sequence[int] | None = None
    """The pages of the sliding layers. By default they have the same numbers as `pages`."""
    state: StateSlots | None = None

    @property
    def rows(self) -> int:
        return len(self.text) + len(self.guesses)


def build_batch(segments: Sequence[Segment], device: torch.device | None = None) -> Batch:
    """The batch, by default on the host."""
    columns, starts, table = lay_out(segments)
    if device is None or device.type == "cpu":
        return Batch(*map(torch.from_numpy, (*columns, starts, table)))
    return Batch(*upload(columns, device), *(upload(array, device) for array in (starts, table)))


def lay_out(segments: Sequence[Segment]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """The fields of a batch: those with an entry for each row, stacked; the starts; the page table."""
    rows: list[tuple[int, int, int, int, int]] = []
    starts = [0]
    table = np.zeros((len(segments), max(len(segment.pages) for segment in segments)), np.int64)
    for index, (pages, start, text, guesses, _, _) in enumerate(segments):
        end = start + len(text)
        rows += [(token, slot, slot, slot + 1, 0) for slot, token in enumerate(text, start)]
        rows += [(token, end + mask.bit_count() - 1, end + mask.bit_length() - 1, end, mask) for token, mask in guesses]
        starts.append(len(rows))
        table[index, : len(pages)] = pages
    return np.array(rows, np.int64).T.copy(), np.array(starts, np.int64), table
