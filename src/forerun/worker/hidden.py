"""Which hidden states a pass keeps, and who gets them once it is known which rows became text."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from forerun.speculation.drafter import HiddenReader
from forerun.worker.verification import Rows


class _Wanted(NamedTuple):
    reader: HiddenReader
    part: Rows
    start: int
    place: int
    """Of position `start`, among the rows that are kept."""


class HiddenRows:
    """For one step."""

    def __init__(self, readers: Sequence[HiddenReader], parts: Sequence[Rows]) -> None:
        self.taps = sorted({tap for reader in readers for tap in reader.taps})
        self.rows: list[int] = []
        """Numbered within the pass."""
        self._wanted: list[_Wanted] = []
        first_row = 0
        for part in parts if readers else ():
            chunk, sequence = part.chunk, part.draft.sequence
            end_row = first_row + chunk.count + len(part.draft.tree) - 1
            asked = ((reader, reader.first_wanted(sequence)) for reader in readers)
            starts = {reader: max(at, chunk.start) for reader, at in asked if at is not None and at < part.end}
            if starts:
                earliest = min(starts.values())
                self._wanted += [_Wanted(r, part, at, len(self.rows) + at - earliest) for r, at in starts.items()]
                self.rows += range(first_row + earliest - chunk.start, end_row)
            first_row = end_row

    def deliver(self, hidden: Tensor) -> None:
        """After verification. `hidden` is [rows, taps, width]."""
        for reader, part, start, place in self._wanted:
            guesses = place + part.end - start
            own = hidden[[*range(place, guesses), *(guesses + guess for guess in part.accepted)]]
            if len(reader.taps) < len(self.taps):
                own = own[:, [self.taps.index(tap) for tap in reader.taps]]
            reader.read_hidden(part.draft.sequence, start, own)
