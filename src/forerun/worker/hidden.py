"""Which hidden states a pass keeps, and who gets them once it is known which rows became text."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from forerun.runtime.runner import Scores
from forerun.speculation.drafter import HiddenReader
from forerun.worker.verification import Rows


class _Wanted(NamedTuple):
    reader: HiddenReader
    part: Rows
    start: int
    rows: range
    """Those of the text from position `start` on, then all the guesses."""


class HiddenRows:
    """For one step. Rows are numbered within its pass."""

    def __init__(self, readers: Sequence[HiddenReader], parts: Sequence[Rows]) -> None:
        self._wanted: list[_Wanted] = []
        first_row = 0
        for part in parts if readers else ():
            chunk = part.chunk
            end_row = first_row + chunk.count + len(part.draft.tree) - 1
            for reader in readers:
                if (start := reader.first_wanted(part.draft.sequence)) is not None and start < part.end:
                    start = max(start, chunk.start)
                    self._wanted.append(_Wanted(reader, part, start, range(first_row + start - chunk.start, end_row)))
            first_row = end_row
        self.taps = sorted({tap for wanted in self._wanted for tap in wanted.reader.taps})
        self.rows = sorted({row for wanted in self._wanted for row in wanted.rows})
        self.scored = {row for wanted in self._wanted if wanted.reader.wants_logits for row in wanted.rows}
        """Those whose logits are wanted too."""

    def deliver(self, scores: Scores, outputs: Sequence[int]) -> None:
        """After verification. `outputs` are the rows that the logits are for, in ascending order."""
        for wanted in self._wanted:
            try:
                self._deliver(wanted, scores, outputs)
            except Exception as error:
                wanted.reader.fail(error)

    def _deliver(self, wanted: _Wanted, scores: Scores, outputs: Sequence[int]) -> None:
        reader, part, start, rows = wanted
        assert scores.hidden is not None
        text = part.end - start
        kept = [*range(text), *(text + guess for guess in part.accepted)]
        first = bisect_left(self.rows, rows.start)
        hidden = self._own_taps(reader, _take(scores.hidden, first, kept))
        logits = _take(scores.logits, bisect_left(outputs, rows.start), kept) if reader.wants_logits else None
        reader.read_hidden(part.draft.sequence, start, hidden, logits)
        if reader.wants_rejected and (rejected := sorted(set(range(len(rows) - text)) - set(part.accepted))):
            hidden = self._own_taps(reader, scores.hidden[[first + text + guess for guess in rejected]])
            paths = [part.draft.tree.paths[guess + 1] for guess in rejected]
            reader.read_rejected(part.draft.sequence, part.end - 1, paths, hidden)

    def _own_taps(self, reader: HiddenReader, hidden: Tensor) -> Tensor:
        if len(reader.taps) == len(self.taps):
            return hidden
        return hidden[:, [self.taps.index(tap) for tap in reader.taps]]


def _take(tensor: Tensor, first: int, offsets: Sequence[int]) -> Tensor:
    """The offsets ascend from 0. Without gaps, as in every step without a tree, nothing is copied."""
    if offsets[-1] == len(offsets) - 1:
        return tensor[first : first + len(offsets)]
    return tensor[[first + offset for offset in offsets]]
