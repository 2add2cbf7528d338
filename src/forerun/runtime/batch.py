"""Lays out the rows of a pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.ops.transfer import HOST
from forerun.ops.types import LONG_TEXT, Batch, HostBatch
from forerun.step import StateSlots

_NO_STATE = StateSlots(-1)


class Guess(NamedTuple):
    """A row that hangs in a tree after the text."""

    token: int
    ancestry: int
    """Bit i is set if the i-th slot after the text holds this row or an ancestor of it. The highest is its own."""


class TreeSlots:
    """Gives the guesses of one tree the slots after a text, in turn. A guess is named by its path from the root."""

    __slots__ = ("masks", "used")

    def __init__(self) -> None:
        self.masks: dict[tuple[int, ...], int] = {(): 0}
        """Each guess's `Guess.ancestry`. The root is the text's last token, and has no slot."""
        self.used = 0

    def place(self, paths: Sequence[tuple[int, ...]]) -> list[tuple[int, int]]:
        """A segment's `guesses` for these paths. Each one's parent must have been placed before it."""
        masks, bit, guesses = self.masks, 1 << self.used, []
        for path in paths:
            masks[path] = mask = masks[path[:-1]] | bit
            guesses.append((path[-1], mask))
            bit <<= 1
        self.used += len(paths)
        return guesses

    def slot(self, path: tuple[int, ...]) -> int:
        return self.masks[path].bit_length() - 1


class Segment(NamedTuple):
    """One sequence's rows in a pass: text that fills the slots from `start` on, then guesses."""

    pages: Sequence[int]
    start: int
    text: Sequence[int]
    guesses: Sequence[tuple[int, int]] = ()
    """Each is a `Guess`, or the plain pair, which is quicker to make."""
    window_pages: Sequence[int] | None = None
    """The pages of the sliding layers. By default they have the same numbers as `pages`."""
    state: StateSlots | None = None
    is_long: bool = False
    """Whether its text takes LongRoPE's long frequencies."""

    @property
    def sliding_pages(self) -> Sequence[int]:
        return self.pages if self.window_pages is None else self.window_pages

    @property
    def rows(self) -> int:
        return len(self.text) + len(self.guesses)


class Layout(NamedTuple):
    """The fields of a batch on the host, end to end, so that one copy takes them to a device."""

    numbers: NDArray[np.int64]
    """Five fields with an entry for each row, the starts, the states, the page table, and any of sliding layers."""
    sizes: list[int]


def build_batch(segments: Sequence[Segment], device: torch.device = HOST) -> Batch:
    numbers, sizes = lay_out(segments)
    return HostBatch(_fields(numbers, sizes, len(segments)), device)


def _fields(numbers: Any, sizes: list[int], sequences: int) -> list[Any]:
    """Views of an array or a tensor, in the order of a batch's fields."""
    views, first = [], 0
    for size in sizes:
        views.append(numbers[first : first + size])
        first += size
    states, *tables = [view.reshape(sequences, -1) for view in views[6:]]
    return [*views[:6], tables[0], tables[-1], states]


def lay_out(segments: Sequence[Segment]) -> Layout:
    fields: list[list[int]] = [[], [], [], [], [], [0], [], [], []]
    tokens, positions, slots, prefixes, masks, starts, states, table, window_table = fields
    width = max([len(segment.pages) for segment in segments])
    sliding = any([segment.window_pages is not None for segment in segments])
    for segment in segments:
        pages, start, text, guesses = segment.pages, segment.start, segment.text, segment.guesses
        end, offset = start + len(text), LONG_TEXT if segment.is_long else 0
        tokens += text
        for position in range(start, end):
            positions.append(offset + position)
            slots.append(position)
            prefixes.append(position + 1)
            masks.append(0)
        for token, mask in guesses:
            tokens.append(token)
            positions.append(offset + end + mask.bit_count() - 1)
            slots.append(end + mask.bit_length() - 1)
            prefixes.append(end)
            masks.append(mask)
        starts.append(len(tokens))
        states += segment.state or _NO_STATE
        table += pages
        table += [0] * (width - len(pages))
        if sliding:
            window_pages = segment.sliding_pages[:width]
            window_table += window_pages
            window_table += [0] * (width - len(window_pages))
    if not sliding:
        fields.pop()
    numbers: list[int] = []
    for field in fields:
        numbers += field
    return Layout(np.array(numbers, np.int64), [len(field) for field in fields])
