"""Lays out the rows of a pass."""

from array import array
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
        wrap = torch.from_numpy
        page_table = wrap(tables[0])
        window_table = wrap(tables[1]) if len(tables) > 1 else page_table
        rows = wrap(columns[0]), wrap(columns[1]), wrap(columns[2]), wrap(columns[3]), wrap(columns[4])
        return Batch(*rows, wrap(starts), page_table, window_table, wrap(states))
    uploaded = upload(tables, device)
    fields = *upload(columns, device), upload(starts, device), uploaded[0], uploaded[-1], upload(states, device)
    return Batch(*fields)


def lay_out(segments: Sequence[Segment]) -> Layout:
    """All the numbers go through one flat list, which is the quickest way into an array."""
    columns: list[list[int]] = [[], [], [], [], []]
    tokens, positions, slots, prefixes, masks = columns
    starts, states, table, window_table = [0], list[int](), list[int](), list[int]()
    width = max([len(segment.pages) for segment in segments])
    sliding = any([segment.window_pages is not None for segment in segments])
    for segment in segments:
        pages, start, text, guesses, _, state = segment
        end = start + len(text)
        if text:
            tokens += text
            positions += range(start, end)
            slots += range(start, end)
            prefixes += range(start + 1, end + 1)
            masks += [0] * len(text)
        for token, mask in guesses:
            tokens.append(token)
            positions.append(end + mask.bit_count() - 1)
            slots.append(end + mask.bit_length() - 1)
            prefixes.append(end)
            masks.append(mask)
        starts.append(len(tokens))
        states += state or _NO_STATE
        table += pages
        table += [0] * (width - len(pages))
        if sliding:
            window_pages = segment.sliding_pages[:width]
            window_table += window_pages
            window_table += [0] * (width - len(window_pages))
    first = 5 * len(tokens)
    second, third = first + len(starts), first + len(starts) + len(states)
    numbers = array("q", tokens + positions + slots + prefixes + masks + starts + states + table + window_table)
    flat = np.frombuffer(numbers, np.int64)
    tables = flat[third:].reshape(1 + sliding, len(segments), width)
    return Layout(
        flat[:first].reshape(5, -1), flat[first:second], tables, flat[second:third].reshape(len(segments), -1)
    )
