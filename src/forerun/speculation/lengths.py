"""How much longer an answer will run, judging by recent ones."""

from bisect import bisect_right
from collections import deque

from forerun.speculation.sequence import SequenceState

_FIRST_USUAL = 64  # tokens that an answer is expected to have before any has ended: a short paragraph
_LEAST_EXPECTED = 4  # tokens, so that an answer about to reach the usual length is not written off
_REMEMBERED = 32  # answers; enough for the share below to rest on several
_SHORT_SHARE = 1 / 8  # of recent answers, how many may have ended sooner than an answer is counted on to run
_SHORT_ANSWER = 8  # tokens that an answer is counted on to reach when nothing is known


class AnswerLengths:
    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=_REMEMBERED)
        self._ascending: list[int] = []
        self._paces: dict[SequenceState, tuple[int, int]] = {}
        """The tokens and the steps of each sequence that is running."""

    def count_step(self, sequence: SequenceState, tokens: int) -> None:
        written, steps = self._paces.get(sequence, (1, 1))
        self._paces[sequence] = written + tokens, steps + 1

    def record(self, sequence: SequenceState) -> None:
        """An answer that was aborted, was preempted or failed says nothing. One that ran out of room counts double."""
        self._paces.pop(sequence, None)
        if not (sequence.finished or sequence.stopped):
            return
        self._recent.append(sequence.written if sequence.room > 0 else 2 * sequence.written)
        self._ascending = sorted(self._recent)

    def expected(self, sequence: SequenceState) -> float:
        """Tokens to come, by the median of the recent answers that got this far. If none did, as many again."""
        written = sequence.written
        end = self._reached(written, 1 / 2) or (2 * written if self._recent else max(2 * written, _FIRST_USUAL))
        return min(max(end - written, _LEAST_EXPECTED), sequence.room)

    def expected_steps(self, sequence: SequenceState) -> float:
        """At its own pace so far. That of other answers may be owed to a drafter that has yet to read this one."""
        written, steps = self._paces.get(sequence, (1, 1))
        return self.expected(sequence) * steps / written

    def counted_on(self, sequence: SequenceState) -> int:
        """Tokens that all but the shortest of the recent answers wrote from this point on."""
        written = sequence.written
        end = self._reached(written, _SHORT_SHARE) or max(written + written // 2, _SHORT_ANSWER)
        return min(end - written, sequence.room)

    def _reached(self, written: int, share: float) -> int | None:
        """Among the recent answers that were longer than this, the length that only this share fell short of."""
        first = bisect_right(self._ascending, written)
        count = len(self._ascending) - first
        return self._ascending[first + int(share * count)] if count else None
