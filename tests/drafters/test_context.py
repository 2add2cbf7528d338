"""A draft model's bookkeeping, against a cache that fails any misreading."""

import random

import pytest

from forerun.config.scope import Scope
from forerun.drafters.context import DraftContext
from forerun.paging import Pools
from forerun.paging.layout import CacheSizes
from tests.simulated import SimulatedCache


class Model:
    """One draft model, in the role of both the runner and the cache, that serves one text at a time."""

    def __init__(self, sizes):
        self.pools = Pools(sizes, caching=True)
        self.cache = SimulatedCache(sizes)
        self.text = []

    def open(self, text):
        self.text = list(text)
        return DraftContext(list(text), self.pools, self, Scope())

    def run(self, segment):
        assert segment.text or not segment.state or segment.state.restore == -1
        self._write(segment, len(segment.text), len(segment.guesses))

    def commit(self, segment, path):
        self._write(segment, len(path))

    def _write(self, segment, count, spare=0):
        self.cache.check_apart([segment])
        self.cache.check_pages(segment, self.text, segment.start)
        self.cache.check_state(segment, self.text)
        self.cache.write(segment, self.text, segment.start + count, spare)


def write(model, context, draw):
    """One step: catch up, grow a chain over several passes, and accept a part of it."""
    assert context.reserve()
    while context.unread > 24:
        model.run(context.read(23))
    chain = tuple(draw.randrange(50) for _ in range(draw.randrange(6)))
    for depth in range(len(chain) + 1):
        model.run(context.rows_for([chain[:depth]], 1000)[0])
    tokens = [*chain[: draw.randrange(6)], 50]
    model.text += tokens
    context.extend(tokens)


@pytest.mark.parametrize(
    "sizes",
    [CacheSizes(24), CacheSizes(24, 20, 24), CacheSizes(24, states=1, saved_states=3), CacheSizes(24, 20, 24, 1, 3)],
)
def test_each_turn_of_a_conversation_goes_on_from_the_last_and_frees_every_pool(sizes):
    model, draw, text = Model(sizes), random.Random(0), list(range(70))
    for turn in range(4):
        context = model.open(text)
        assert context.unread <= (16 + 3 if turn else 70)
        for _ in range(12):
            write(model, context, draw)
        context.close()
        text = [*model.text, 1, 2]
    assert not any(pool.used for pool in model.pools)


def test_a_text_waits_for_a_state_slot():
    model = Model(CacheSizes(24, states=1))
    first, second = model.open([1]), model.open([2])
    assert first.reserve()
    assert not second.reserve()
    first.close()
    assert second.reserve()


def test_a_recurrent_model_does_not_guess_from_the_state_of_another_text_before_its_first_token():
    """With another tokenizer than the target's, the text stays empty until its first word is whole."""
    context = Model(CacheSizes(24, states=1)).open([])
    assert not context.reserve()
    context.extend([1])
    assert context.reserve()


def test_a_recurrent_model_that_began_with_no_text_goes_on_once_it_has_some():
    model = Model(CacheSizes(24, states=1, saved_states=3))
    context, draw = model.open([]), random.Random(0)
    model.text.append(1)
    context.extend([1])
    for _ in range(12):
        write(model, context, draw)
    context.close()
    assert model.open([*model.text, 1, 2]).unread <= 16 + 3
