"""Running ahead, on a clock that only the drafter's passes move."""

import pytest

from forerun.parallel.asynchronous.speculation_cache import Expectation, SpeculationCache, after, outcomes
from forerun.runtime.cost import PassCost
from forerun.speculation.candidates import Candidate, Candidates
from forerun.speculation.drafter import Drafter
from tests.scripted import sequence_of

CHAIN = {(): 1.0, (1,): 0.8, (1, 2): 0.64}


class Counter(Drafter):
    """Expects the next number, or else the one ten on. Each row takes a second."""

    name = "counter"

    def __init__(self):
        self.cost = PassCost({1: 1.0, 2: 2.0})
        self.now = 0.0
        self.able = True
        self.unread = 0

    def backlog(self, sequence, allowance):
        return self.unread if self.able else None

    def grow(self, tips):
        lasts = [(*sequence.tokens, *path)[-1] for sequence, paths in tips.items() for path in paths]
        self.now += len(lasts)
        return Candidates.from_rows([Candidate(last + 1, 0.8), Candidate(last + 10, 0.1)] for last in lasts)


def run_ahead(deadline, keeps_subtree=True, **settings):
    drafter, expected = Counter(), Expectation((1, 1), prunes=False)
    cache = SpeculationCache(drafter, expected, pytest.fail, lambda: drafter.now, keeps_subtree)
    cache.admit(sequence_of([0], **settings))
    cache.expect({0: CHAIN}, expected, deadline)
    found = {}
    while (reports := cache.advance()) and drafter.now <= deadline:
        found |= reports[0].found
    return cache, drafter, found


def test_outcomes_are_the_candidates_that_the_tree_lacks():
    found = {path: [Candidate(len(path) + 1, 0.8), Candidate(len(path) + 10, 0.1)] for path in CHAIN}
    chances = dict(outcomes(CHAIN, found))
    assert sorted(chances, key=chances.get, reverse=True) == [(1, 2, 3), (10,), (1, 2, 12), (1, 11)]
    assert sum(chances.values()) < 1


def test_with_time_to_spare_every_outcome_has_its_whole_draft():
    cache, drafter, found = run_ahead(deadline=100)
    for outcome in [(1, 2, 3), (10,), (1, 11), (1, 2, 12)]:
        assert set(after(found, outcome)) == {(), (outcome[-1] + 1,)}
    spent = drafter.now
    cache.extend(0, [1, 11])
    assert cache.answer({0: [(), (12,)]}) == []
    assert drafter.now == spent


def test_short_of_time_it_finishes_the_likeliest_drafts_rather_than_begin_all():
    _, _, found = run_ahead(deadline=3 + 4.5)
    assert set(found) - set(CHAIN) == {(1, 2, 3), (1, 2, 3, 4), (10,), (10, 11)}


def test_a_miss_is_drafted_just_in_time():
    cache, _, _ = run_ahead(deadline=100)
    cache.extend(0, [1, 77])
    assert cache.advance() == []
    (report,) = cache.answer({0: [()]})
    assert (report.length, report.found[()][0].token) == (3, 78)


@pytest.mark.parametrize("settings", [{"stop_tokens": [3]}, {"room": 4}])
def test_nothing_is_drafted_past_the_end_of_the_text(settings):
    _, _, found = run_ahead(deadline=100, **settings)
    assert (10,) in found
    assert (1, 2, 3) not in found


@pytest.mark.parametrize(("unread", "warnings"), [(1, []), (500, [0.0])])
def test_a_long_read_is_announced_before_it_begins(unread, warnings):
    drafter, warned = Counter(), []
    drafter.unread = unread
    cache = SpeculationCache(drafter, Expectation((1,), prunes=False), lambda: warned.append(drafter.now))
    cache.admit(sequence_of([0] * (unread + 1)))
    assert cache.advance()
    assert warned == warnings


@pytest.mark.parametrize(("keeps_subtree", "charged"), [(False, [3, 4]), (True, [1, 4])])
def test_a_pass_is_charged_for_the_ancestors_that_it_reads_again(monkeypatch, keeps_subtree, charged):
    cache, drafter, _ = run_ahead(100, keeps_subtree)
    rows = []
    monkeypatch.setattr(drafter.cost, "observe", lambda load, seconds: rows.append(load[0][0]))
    cache.extend(0, [1, 2, 3])
    cache.expect({0: {(): 1.0, (4,): 0.8, (4, 5): 0.64}}, Expectation((1,), prunes=False), None)
    grown = [len(cache.advance()[0].found) for _ in range(2)]
    assert (grown, rows) == ([1, 4], charged)


def test_a_drafter_that_cannot_guess_says_so_once():
    cache, drafter, _ = run_ahead(deadline=0)
    drafter.able = False
    cache.expect({0: {(): 1.0, (5,): 0.5}}, Expectation((1,), prunes=True), None)
    assert [report.found for report in cache.advance()] == [None]
    assert cache.advance() == []


def test_it_begins_no_more_drafts_than_the_drafters_tree_can_finish():
    drafter, expected = Counter(), Expectation((1,) * 25, prunes=False)
    cache = SpeculationCache(drafter, expected, pytest.fail, lambda: drafter.now)
    cache.admit(sequence_of([0], max_tokens=100))
    cache.expect({0: CHAIN}, expected, 1000)
    found = {}
    while reports := cache.advance():
        found |= reports[0].found
    assert [len(after(found, outcome)) for outcome in [(1, 2, 3), (10,), (1, 2, 12), (1, 11)]] == [25, 25, 0, 0]
