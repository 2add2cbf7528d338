"""Lays out the rows of a pass."""

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.ops.transfer import HOST
from forerun.ops.types import LONG_TEXT, Batch, HostBatch
from forerun.paging.layout import StateSlots

_Path = tuple[int, ...]
_NO_STATE = StateSlots(-1)
_PAGE_ZERO = array("q", [0])


class Guess(NamedTuple):
    """A row that hangs in a tree after the text."""

    token: int
    ancestry: int
    """Bit i is set if the i-th slot after the text holds this row or an ancestor of it. The highest is its own."""


class TreeSlots:
    """Gives the guesses of one tree the slots after a text, in turn. A guess is named by its path from the root."""

    __slots__ = ("masks", "used")

    def __init__(self) -> None:
        self.masks: dict[_Path, int] = {(): 0}
        """Each guess's `Guess.ancestry`. The root is the text's last token, and has no slot."""
        self.used = 0

    def place(self, paths: Sequence[_Path]) -> list[tuple[int, int]]:
        """A segment's `guesses` for these paths. Each one's parent must have been placed before it."""
        masks, bit, guesses = self.masks, 1 << self.used, []
        for path in paths:
            masks[path] = mask = masks[path[:-1]] | bit
            guesses.append((path[-1], mask))
            bit <<= 1
        self.used += len(paths)
        return guesses

    def slot(self, path: _Path) -> int:
        return self.masks[path].bit_length() - 1

    def along(self, path: _Path) -> list[int]:
        """The slots of a guess's ancestors and its own."""
        mask = self.masks[path]
        return [slot for slot in range(mask.bit_length()) if mask >> slot & 1]

    def below(self, root: _Path) -> list[_Path]:
        """The guesses that descend from one, in the order of their slots, so with parents first."""
        found = {root: None}
        for path in sorted(self.masks, key=self.masks.__getitem__):
            if path[:-1] in found:
                found[path] = None
        return list(found)[1:]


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


def build_batch(segments: Sequence[Segment], device: torch.device = HOST) -> Batch:
    columns: list[list[int]] = [[], [], [], [], [], [0], []]
    tokens, positions, slots, prefixes, masks, starts, states = columns
    sliding = False
    for _, start, text, guesses, window_pages, state, is_long in segments:
        end, offset = start + len(text), LONG_TEXT if is_long else 0
        if text:
            tokens += text
            positions += range(offset + start, offset + end)
            slots += range(start, end)
            prefixes += range(start + 1, end + 1)
            masks += [0] * len(text)
        for token, mask in guesses:
            tokens.append(token)
            positions.append(offset + end + mask.bit_count() - 1)
            slots.append(end + mask.bit_length() - 1)
            prefixes.append(end)
            masks.append(mask)
        starts.append(len(tokens))
        states += state or _NO_STATE
        sliding |= window_pages is not None
    pages = [segment.pages for segment in segments]
    width = max(map(len, pages))
    table = window_table = _padded(pages, width)
    if sliding:
        window_table = _padded([segment.sliding_pages[:width] for segment in segments], width)
    numbers = [*tokens, *positions, *slots, *prefixes, *masks, *states, *starts]
    # `struct` converts them four times as fast as NumPy would.
    whole, rows = np.frombuffer(bytearray(struct.pack(f"{len(numbers)}q", *numbers)), np.int64), len(tokens)
    by_row = [whole[column * rows : (column + 1) * rows] for column in range(5)]
    by_sequence = whole[5 * rows : -len(starts)].reshape(len(segments), -1)
    return HostBatch([*by_row, whole[-len(starts) :], table, window_table, by_sequence], device)


def _padded(tables: Sequence[Sequence[int]], width: int) -> NDArray[np.int64]:
    """A table that is an `array`, as those of paging are, is copied whole, however long its text is."""
    numbers = array("q")
    for table in tables:
        numbers.extend(table)
        if len(table) < width:
            numbers += _PAGE_ZERO * (width - len(table))
    return np.ndarray((len(tables), width), np.int64, numbers)
