"""Which rows of a pass the observers want, and their delivery once it is known which guesses became text."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.runtime.runner import Scores
from forerun.speculation.observer import Observation, Observer
from forerun.worker.verification import Rows


class _Wanted(NamedTuple):
    observer: Observer
    part: Rows
    start: int
    rows: range
    """Those of the text from position `start` on, then all the guesses."""


class ObservedRows:
    """For one step. Rows are numbered within its pass."""

    def __init__(self, observers: Sequence[Observer], parts: Sequence[Rows]) -> None:
        self._wanted: list[_Wanted] = []
        first_row = 0
        for part in parts if observers else ():
            chunk = part.chunk
            end_row = first_row + chunk.count + len(part.draft.tree) - 1
            for observer in observers:
                if (start := observer.first_wanted(part.draft.sequence)) is not None and start < part.end:
                    start = max(start, chunk.start)
                    self._wanted.append(_Wanted(observer, part, start, range(first_row + start - chunk.start, end_row)))
            first_row = end_row
        self.taps = sorted({tap for wanted in self._wanted for tap in wanted.observer.taps})
        self.tapped = sorted({row for wanted in self._wanted if wanted.observer.taps for row in wanted.rows})
        """The rows whose hidden states are wanted."""
        self.scored = {row for wanted in self._wanted if wanted.observer.wants_logits for row in wanted.rows}
        """The rows whose logits are wanted."""

    def deliver(self, scores: Scores, outputs: Sequence[int]) -> None:
        """After verification. `outputs` are the rows that the logits are for, in ascending order."""
        for observer, part, start, rows in self._wanted:
            text = part.end - start
            rejected = sorted(set(range(len(rows) - text)) - set(part.accepted)) if observer.wants_rejected else []
            shown = [*range(text), *(text + guess for guess in [*part.accepted, *rejected])]
            hidden = self._hidden(observer, scores, rows.start, shown)
            logits = _take(scores.logits, bisect_left(outputs, rows.start), shown) if observer.wants_logits else None
            paths = [part.draft.tree.paths[guess + 1] for guess in rejected]
            observer.observe(part.draft.sequence, Observation(start, hidden, logits, paths, part.end - 1))

    def _hidden(self, observer: Observer, scores: Scores, first_row: int, offsets: list[int]) -> Tensor:
        if not observer.taps:
            return torch.empty(len(offsets), 0, 0)
        assert scores.hidden is not None
        hidden = _take(scores.hidden, bisect_left(self.tapped, first_row), offsets)
        if len(observer.taps) == len(self.taps):
            return hidden
        return hidden[:, [self.taps.index(tap) for tap in observer.taps]]


def _take(tensor: Tensor, first: int, offsets: list[int]) -> Tensor:
    """Consecutive rows, as in every step without a tree, are not copied."""
    if offsets == list(range(len(offsets))):
        return tensor[first : first + len(offsets)]
    return tensor[[first + offset for offset in offsets]]
