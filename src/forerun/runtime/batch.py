"""Lays out the rows of a pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.ops.transfer import upload
from forerun.ops.types import Batch
from forerun.step import StateSlots

_NO_STATE = StateSlots(-1)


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
    def sliding_pages(self) -> Sequence[int]:
        return self.pages if self.window_pages is None else self.window_pages

    @property
    def rows(self) -> int:
        return len(self.text) + len(self.guesses)


class Layout(NamedTuple):
    """The fields of a batch, on the host."""

    columns: NDArray[np.int64]
    """Those with an entry for each row, stacked."""
    starts: NDArray[np.int64]
    tables: NDArray[np.int64]
    """The page table, and the sliding layers' if it is another."""
    states: NDArray[np.int64]


def build_batch(segments: Sequence[Segment], device: torch.device | None = None) -> Batch:
    """The batch, by default on the host."""
    columns, starts, tables, states = lay_out(segments)
    if device is None or device.type == "cpu":
        return Batch(*map(torch.from_numpy, (*columns, starts, tables[0], tables[-1], states)))
    uploaded = upload(tables, device)
    fields = *upload(columns, device), upload(starts, device), uploaded[0], uploaded[-1], upload(states, device)
    return Batch(*fields)


def lay_out(segments: Sequence[Segment]) -> Layout:
    rows: list[tuple[int, int, int, int, int]] = []
    starts = [0]
    sliding = any(segment.window_pages is not None for segment in segments)
    tables = np.zeros((1 + sliding, len(segments), max(len(segment.pages) for segment in segments)), np.int64)
    for index, segment in enumerate(segments):
        pages, start, text, guesses, *_ = segment
        end = start + len(text)
        rows += [(token, slot, slot, slot + 1, 0) for slot, token in enumerate(text, start)]
        rows += [(token, end + mask.bit_count() - 1, end + mask.bit_length() - 1, end, mask) for token, mask in guesses]
        starts.append(len(rows))
        tables[0, index, : len(pages)] = pages
        if sliding:
            window_pages = segment.sliding_pages[: tables.shape[2]]
            tables[1, index, : len(window_pages)] = window_pages
    states = np.array([segment.state or _NO_STATE for segment in segments], np.int64)
    return Layout(np.array(rows, np.int64).T.copy(), np.array(starts, np.int64), tables, states)
