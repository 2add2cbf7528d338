"""Lays out the rows of a pass."""

import struct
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
    fields: list[list[int]] = [[], [], [], [], [], [0], [], [], []]
    tokens, positions, slots, prefixes, masks, starts, table, window_table, states = fields
    width = max([len(segment.pages) for segment in segments])
    sliding = any([segment.window_pages is not None for segment in segments])
    for pages, start, text, guesses, window_pages, state, is_long in segments:
        end, offset = start + len(text), LONG_TEXT if is_long else 0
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
        states += state or _NO_STATE
        table += pages
        table += [0] * (width - len(pages))
        if sliding:
            window_pages = (pages if window_pages is None else window_pages)[:width]
            window_table += window_pages
            window_table += [0] * (width - len(window_pages))
    arrays = _as_arrays(fields)
    pages_array = arrays[6].reshape(len(segments), width)
    window_array = arrays[7].reshape(len(segments), width) if sliding else pages_array
    return HostBatch([*arrays[:6], pages_array, window_array, arrays[8].reshape(len(segments), -1)], device)


def _as_arrays(fields: list[list[int]]) -> list[NDArray[np.int64]]:
    """Views of one buffer, which `struct` fills four times as fast as NumPy would."""
    numbers: list[int] = []
    parts = []
    for field in fields:
        parts.append(slice(len(numbers), len(numbers) + len(field)))
        numbers += field
    whole = np.frombuffer(bytearray(struct.pack(f"{len(numbers)}q", *numbers)), np.int64)
    return [whole[part] for part in parts]
