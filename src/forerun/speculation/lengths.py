"""How much longer an answer will run, judging by recent ones."""

from collections import deque

from forerun.speculation.sequence import SequenceState

_REMEMBERED = 32
_SHORT_SHARE = 1 / 8  # of recent answers, how many may have ended sooner than an answer is counted on to run
_SHORT_ANSWER = 8


class AnswerLengths:
    def __init__(self) -> None:
        self._usual = 64.0
        self._recent: deque[int] = deque(maxlen=_REMEMBERED)
        self._paces: dict[SequenceState, tuple[int, int]] = {}
        """The tokens and the steps of each sequence that is running."""

    def count_step(self, sequence: SequenceState, tokens: int) -> None:
        written, steps = self._paces.get(sequence, (1, 1))
        self._paces[sequence] = written + tokens, steps + 1

    def record(self, sequence: SequenceState) -> None:
        """One that was aborted, was preempted or failed says nothing. One that ran out of room gives a lower bound."""
        self._paces.pop(sequence, None)
        if not (sequence.finished or sequence.stopped):
            return
        if sequence.room > 0:
            self._usual += 0.3 * (sequence.written - self._usual)
        self._recent.append(sequence.written if sequence.room > 0 else 2 * sequence.written)

    def expected(self, sequence: SequenceState) -> float:
        """Tokens to come. A text that has outlasted the usual answer is expected to go on for as long again."""
        return min(sequence.room, max(self._usual - sequence.written, sequence.written, 4))

    def expected_steps(self, sequence: SequenceState) -> float:
        """At its own pace so far. That of other answers may be owed to a drafter that has yet to read this one."""
        written, steps = self._paces.get(sequence, (1, 1))
        return self.expected(sequence) * steps / written

    def counted_on(self, sequence: SequenceState) -> int:
        """Tokens that all but the shortest of the recent answers wrote from this point on."""
        written = sequence.written
        longer = sorted(length for length in self._recent if length > written)
        end = longer[int(_SHORT_SHARE * len(longer))] if longer else max(written + written // 2, _SHORT_ANSWER)
        return min(end - written, sequence.room)
