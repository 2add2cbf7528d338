"""The train and validation split: which examples a head is fitted to, and which are held out to score it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from forerun.training.dataset import Dataset, Example, Shard

_HELD_OUT_EVERY = 20  # texts
_WINDOW_TOKENS = 150_000  # in memory at a time: over a gigabyte at a width of 2,048
VALIDATION_TOKENS = 4096
"""How many held-out tokens a head is scored on, which gives a sampling error of about a point."""


class Split(NamedTuple):
    tokens: int
    windows: Sequence[Callable[[], list[Example]]]
    """The training examples. Each function reads as many of them as may be in memory at a time."""
    held_out: Sequence[Example]


def split_of(dataset: Dataset, window_tokens: int | None = None) -> Split:
    size = min(window_tokens or _WINDOW_TOKENS, _WINDOW_TOKENS)
    starts = itertools.accumulate((shard.tokens for shard in dataset.shards), initial=0)
    groups = itertools.groupby(zip(dataset.shards, starts, strict=False), key=lambda pair: pair[1] // size)

    def read(shards: list[Shard]) -> list[Example]:
        return list(examples_of(dataset, shards, held_out=False))

    windows = [partial(read, [shard for shard, _ in group]) for _, group in groups]
    return Split(dataset.tokens, windows, held_out_of(dataset, VALIDATION_TOKENS))


def held_out_of(dataset: Dataset, answer_tokens: int) -> list[Example]:
    """The first held-out examples, until their answers have this many tokens. They keep no shard in memory."""
    examples = []
    for example in examples_of(dataset, dataset.shards, held_out=True):
        if answer_tokens <= 0:
            break
        if (count := min(len(example.tokens) - example.answer, example.text_rows - 1)) > 0:
            examples.append(example._replace(hidden=example.hidden.clone()))
            answer_tokens -= count
    return examples


def examples_of(dataset: Dataset, shards: Iterable[Shard], held_out: bool) -> Iterator[Example]:
    """An example's place in the whole dataset decides whether it is held out, so that never changes."""
    counts = itertools.accumulate((len(shard.numbers) for shard in dataset.shards), initial=0)
    firsts = dict(zip((shard.path for shard in dataset.shards), counts, strict=False))
    for shard in shards:
        for place, example in enumerate(dataset.examples(shard), firsts[shard.path]):
            if (place % _HELD_OUT_EVERY == 0) == held_out:
                yield example
