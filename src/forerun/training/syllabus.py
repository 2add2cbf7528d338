"""Which lessons a head is fitted to, and which are held out to judge it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from forerun.training.corpus import Corpus, Lesson, Shard

_HELD_OUT_EVERY = 20  # texts
_WINDOW_TOKENS = 150_000
JUDGED_TOKENS = 4096


class Syllabus(NamedTuple):
    tokens: int
    windows: Sequence[Callable[[], list[Lesson]]]
    """Each reads as many lessons as may be in memory at a time."""
    held_out: Sequence[Lesson]


def syllabus_of(corpus: Corpus, window_tokens: int | None = None) -> Syllabus:
    size = min(window_tokens or _WINDOW_TOKENS, _WINDOW_TOKENS)
    starts = itertools.accumulate((shard.tokens for shard in corpus.shards), initial=0)
    groups = itertools.groupby(zip(corpus.shards, starts, strict=False), key=lambda pair: pair[1] // size)

    def read(shards: list[Shard]) -> list[Lesson]:
        return list(lessons_of(corpus, shards, held_out=False))

    windows = [partial(read, [shard for shard, _ in group]) for _, group in groups]
    return Syllabus(corpus.tokens, windows, held_out_of(corpus, JUDGED_TOKENS))


def held_out_of(corpus: Corpus, answer_tokens: int) -> list[Lesson]:
    """The first held-out lessons, until their answers have this many tokens. They keep no shard in memory."""
    lessons = []
    for lesson in lessons_of(corpus, corpus.shards, held_out=True):
        if answer_tokens <= 0:
            break
        if (count := min(len(lesson.tokens) - lesson.answer, lesson.text_rows - 1)) > 0:
            lessons.append(lesson._replace(hidden=lesson.hidden.clone()))
            answer_tokens -= count
    return lessons


def lessons_of(corpus: Corpus, shards: Iterable[Shard], held_out: bool) -> Iterator[Lesson]:
    """A lesson's place in the whole corpus decides whether it is held out, so that never changes."""
    counts = itertools.accumulate((len(shard.numbers) for shard in corpus.shards), initial=0)
    firsts = dict(zip((shard.path for shard in corpus.shards), counts, strict=False))
    for shard in shards:
        for place, lesson in enumerate(corpus.lessons(shard), firsts[shard.path]):
            if (place % _HELD_OUT_EVERY == 0) == held_out:
                yield lesson
