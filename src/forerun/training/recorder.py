"""Keeps the hidden states that requests compute anyway."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from forerun.drafters.head.network import HeadSpec, unit_scale
from forerun.errors import ForerunError
from forerun.speculation.observer import Observation, Observer
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path, Token
from forerun.training.memory import row_bytes

_PROMPT_ROWS = 64  # from a prompt's end: a head guesses answers, and long prompts would crowd those out
_TEXT_ROWS = 1024  # from one request, so that no long answer fills the memory
_CONTEXT = 2048  # tokens before the first row, in which n-gram continuations are found
_TOKEN_BYTES = 48  # in a list, and again in an array


def text_bytes(spec: HeadSpec, rows: int, tokens: int) -> int:
    return rows * row_bytes(spec) + tokens * _TOKEN_BYTES


@dataclass
class Recording:
    """An example that lacks the target's likeliest tokens."""

    start: int
    """The position of its first row."""
    count: int = 0
    """Its rows of text."""
    text: list[Tensor] = field(default_factory=list)
    rejected: list[Tensor] = field(default_factory=list)
    branches: list[tuple[int, Token]] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    """This and `answer` are as in `Example`, and are filled in when the sequence ends."""
    answer: int = 0

    @property
    def rows(self) -> int:
        return self.count + len(self.branches)


class Recorder(Observer):
    """Holds the texts of requests until the engine is idle. When it is full, the oldest texts go."""

    wants_rejected = True

    def __init__(self, spec: HeadSpec, limit: int, salted: bool = False) -> None:
        """Requests with a `cache_salt` are recorded only if `salted`."""
        self._salted = salted
        self._failure: str | None = None
        self.taps = spec.taps
        self.limit = limit
        """In bytes, for the texts under way and those that wait."""
        self._spec = spec
        self._open: dict[SequenceState, Recording] = {}
        self._waiting: deque[Recording] = deque()
        self._bytes = 0

    def take(self) -> Recording | None:
        """The oldest of the texts that have ended. It raises once recording has failed."""
        if self._failure:
            raise ForerunError(self._failure)
        return self._pop() if self._waiting else None

    def first_wanted(self, sequence: SequenceState) -> int | None:
        admission = sequence.admission
        if self._failure or (admission.scope.salt and not self._salted):
            return None
        if not admission.params.speculate or admission.max_length - admission.prompt_length < 3:
            return None
        if (recording := self._open.get(sequence)) and recording.count >= _TEXT_ROWS:
            return None
        preempted = len(admission.tokens) > admission.prompt_length  # its text so far has been recorded
        return max(len(admission.tokens) - (1 if preempted else _PROMPT_ROWS), 0)

    def observe(self, sequence: SequenceState, seen: Observation) -> None:
        start, hidden = seen.start, seen.hidden[: seen.text_rows]
        recording = self._open.setdefault(sequence, Recording(start))
        if start == recording.start + recording.count and self._reserve(len(hidden)):  # a gap ends the recording
            recording.text.append(_stored(hidden))
            recording.count += len(hidden)
        if seen.rejected:
            self._keep_rejected(sequence, seen.root, seen.rejected, seen.hidden[seen.text_rows :])

    def _keep_rejected(self, sequence: SequenceState, root: int, paths: Sequence[Path], hidden: Tensor) -> None:
        """Keeps those that follow the text itself, and no more of them than the answer has tokens."""
        recording, accepted = self._open[sequence], tuple(sequence.tokens[root + 1 : -1])
        if root + len(accepted) >= recording.start + recording.count:
            return
        kept = [place for place, path in enumerate(paths) if path[:-1] == accepted[: len(path) - 1]]
        kept = kept[: max(sequence.written - len(recording.branches), 0)]
        if kept and self._reserve(len(kept)):
            recording.rejected.append(_stored(hidden[kept]))
            recording.branches += [(root + len(paths[at]) - 1 - recording.start, paths[at][-1]) for at in kept]

    def release(self, sequence: SequenceState) -> None:
        if not (recording := self._open.pop(sequence, None)):
            return
        first, end = max(recording.start - _CONTEXT, 0), recording.start + recording.count
        if recording.count < 2 or end <= sequence.admission.prompt_length:
            self._bytes -= text_bytes(self._spec, recording.rows, 0)
            return
        recording.tokens = sequence.tokens[first:end]
        recording.answer = max(sequence.admission.prompt_length - first, 0)
        self._bytes += text_bytes(self._spec, 0, len(recording.tokens))
        self._waiting.append(recording)

    def fail(self, error: Exception) -> None:
        self._failure = f"A request could not be recorded: {type(error).__name__}: {error}"
        self._open.clear()
        self._waiting.clear()

    def _reserve(self, rows: int) -> bool:
        size = text_bytes(self._spec, rows, 0)
        while self._waiting and self._bytes + size > self.limit:
            self._pop()
        fits = self._bytes + size <= self.limit
        self._bytes += size if fits else 0
        return fits

    def _pop(self) -> Recording:
        recording = self._waiting.popleft()
        self._bytes -= text_bytes(self._spec, recording.rows, len(recording.tokens))
        return recording


def _stored(hidden: Tensor) -> Tensor:
    return unit_scale(hidden).half().cpu()
