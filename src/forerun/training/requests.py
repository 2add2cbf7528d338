"""The lessons that came from users' requests."""

import hashlib
import itertools
from collections import deque
from pathlib import Path

import torch

from forerun.drafters.head.network import HeadSpec
from forerun.runtime.model import Model
from forerun.training.corpus import SHARD_TOKENS, Corpus, Lesson
from forerun.training.recorder import Recorder, Recording, text_bytes
from forerun.training.teacher import likeliest

_KEPT_SHARE = 0.75  # of the memory. The rest is for what comes in while a head is fitted to these.
_HELD_OUT_EVERY = 10  # prompts
_SCORED_ROWS = 32  # at once


class RequestLessons:
    """The latest that fit the memory. They reach the disk only if a folder is given, and are bounded there too."""

    def __init__(self, spec: HeadSpec, limit: int, folder: Path | None, target: str, salted: bool = False) -> None:
        self.recorder = Recorder(spec, limit, salted)
        self.taken = 0
        """Rows, since the start."""
        self._spec = spec
        self._limit = limit
        self._lessons: deque[Lesson] = deque()
        self._bytes = 0
        self._corpus = Corpus(folder, target, spec.taps) if folder else None
        self._unsaved: list[Lesson] = []

    @property
    def tokens(self) -> int:
        return sum(len(lesson.hidden) for lesson in self._lessons)

    def restore(self) -> None:
        """Read those that an earlier run left in the folder."""
        if corpus := self._corpus:
            for lesson in itertools.chain.from_iterable(map(corpus.lessons, corpus.shards)):
                self._keep(lesson._replace(hidden=lesson.hidden.clone()))

    def score(self, target: Model) -> None:
        """Make lessons of the texts that have been recorded."""
        while recording := self.recorder.take():
            lesson = _lesson(recording, target)
            self._keep(lesson)
            self.taken += len(lesson.hidden)
            if self._corpus:
                self._unsaved.append(lesson)
                if sum(len(each.hidden) for each in self._unsaved) >= SHARD_TOKENS:
                    self.save()

    def save(self) -> None:
        if self._corpus and self._unsaved:
            unsaved, self._unsaved = self._unsaved, []
            self._corpus.add(unsaved, 0.0)
            self._corpus.keep_latest(self.tokens)

    def part(self, held_out: bool) -> list[Lesson]:
        """The newest first."""
        return [lesson for lesson in reversed(self._lessons) if (lesson.number % _HELD_OUT_EVERY == 0) == held_out]

    def _keep(self, lesson: Lesson) -> None:
        self._lessons.append(lesson)
        self._bytes += self._size(lesson)
        while self._bytes > _KEPT_SHARE * self._limit:
            self._bytes -= self._size(self._lessons.popleft())
        self.recorder.limit = self._limit - self._bytes

    def _size(self, lesson: Lesson) -> int:
        return text_bytes(self._spec, len(lesson.hidden), len(lesson.tokens))


def _lesson(recording: Recording, target: Model) -> Lesson:
    """It is numbered by its prompt, so that a request that comes again is never both fitted to and held out."""
    hidden = torch.cat(recording.text + recording.rejected)
    # The last norm undoes the scaling of the stored states.
    parts = hidden[:, -1].split(_SCORED_ROWS)
    scores = [likeliest(target.logits(part.to(target.ops.device, torch.float32))) for part in parts]
    alternatives, logprobs = map(torch.cat, zip(*scores, strict=True))
    prompt = repr(recording.tokens[: recording.answer]).encode()
    number = int.from_bytes(hashlib.blake2b(prompt, digest_size=7).digest())
    return Lesson(number, recording.tokens, recording.answer, hidden, alternatives, logprobs, recording.branches)
