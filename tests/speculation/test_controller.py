"""The controller's decisions, on a simulated machine with a scripted clock."""

import random
import statistics

import pytest

from forerun.drafters.lookup import LookupDrafter
from forerun.runtime.cost import PassCost
from forerun.speculation.candidates import Candidate, Candidates
from forerun.speculation.controller import Controller
from forerun.speculation.draft import Draft
from forerun.speculation.drafter import Drafter
from forerun.speculation.verify import accepted_path
from tests.scripted import sequence_of

WRONG = 2**30
PLAIN = 0.1  # seconds of a pass over one row


def machine(one_row, free_rows):
    """Rows are free until arithmetic catches up with memory."""
    return {rows: one_row * max(1, rows / free_rows) for rows in range(1, 65)}


class Model(Drafter):
    """Its first guess is right with chance `first`, its second with `second`, whatever it claims."""

    name = "model"

    def __init__(self, world, first, second=0.0, seconds=0.004, claims=(0.75, 0.1), least=96):
        self.world, self.first, self.second, self.claims = world, first, second, claims
        self.seconds = seconds
        self.cost = PassCost(machine(seconds, 6))
        self.least = least  # tokens that it needs to read, whatever it is allowed
        self.unread = {}
        self.read = set()
        self.passes = 0
        self.asked = set()

    def backlog(self, sequence, allowance):
        self.unread[sequence] = (
            0 if sequence in self.read else min(len(sequence.tokens) - 1, max(allowance, self.least))
        )
        return self.unread[sequence]

    def grow(self, tips):
        rows = sum(len(paths) + self.unread.pop(sequence, 0) for sequence, paths in tips.items())
        self.world.now += self.seconds * max(1, rows / 6)
        self.read.update(tips)
        self.passes += 1
        self.asked.update(path for paths in tips.values() for path in paths)
        return Candidates.from_rows(
            self._candidates(len(s.tokens) + len(p)) for s, paths in tips.items() for p in paths
        )

    def _candidates(self, position):
        right, luck = self.world.text(position), self.world.luck(position)
        tokens = [right if luck < self.first else WRONG, right if 0 <= luck - self.first < self.second else WRONG + 1]
        return [
            Candidate(token, claim, rank) for rank, (token, claim) in enumerate(zip(tokens, self.claims, strict=True))
        ]


class World:
    def __init__(
        self, free_rows=6, batch=1, prompt=20, room=10**6, period=10**9, lookup=False, keep_grown=False, **model
    ):
        self.now = 0.0
        self.random = random.Random(0)
        self.luck = lambda position: self.random.random()
        self.text = lambda position: position % period
        self.free_rows = free_rows
        self.model = Model(self, **model)
        drafters = [LookupDrafter(1, 4, 2), self.model] if lookup else [self.model]
        self.controller = Controller(drafters, self.measure, keep_grown, clock=lambda: self.now)
        self.sequences = [sequence_of([*map(self.text, range(prompt))], room=room) for _ in range(batch)]
        self.drafts = []

    def measure(self):
        self.now += 3 * PLAIN
        return PassCost(machine(PLAIN, self.free_rows))

    def step(self, stall=0.0, prompt_rows=0, max_nodes=62, max_depth=62):
        self.drafts = [Draft(sequence, max_nodes, min(max_depth, sequence.room - 1)) for sequence in self.sequences]
        load = [(1, 0)] * len(self.drafts) + [(prompt_rows, 0)] * bool(prompt_rows)
        self.controller.draft(self.drafts, load, prefilling=bool(prompt_rows))
        seconds = self.pass_seconds(sum(len(draft.tree) for draft in self.drafts) + prompt_rows) + stall
        self.now += seconds
        if not prompt_rows:
            self.controller.observe([(len(draft.tree), 0) for draft in self.drafts], seconds)
        return sum(self.verify(draft) for draft in self.drafts)

    def verify(self, draft):
        start = len(draft.sequence.tokens)
        path = accepted_path(draft.tree, lambda node: self.text(start + len(draft.tree.paths[node])))
        tokens = [token for _, token in path]
        draft.sequence.tokens += tokens
        self.controller.commit(draft.sequence, tokens)
        return len(tokens)

    def pass_seconds(self, rows):
        return PLAIN * max(1, rows / self.free_rows)

    def speed_up(self, steps):
        began, batch = self.now, len(self.sequences)
        tokens = sum(self.step() for _ in range(steps))
        return tokens / batch * self.pass_seconds(batch) / (self.now - began)

    def answer(self, prompt, length, room=1000):
        """Decodes an answer that ends by itself after `length` tokens, and returns its speed-up."""
        (sequence,) = self.sequences = [sequence_of([*map(self.text, range(prompt))], room=room)]
        began = self.now
        while sequence.written < length:
            self.step()
        sequence.stopped = True
        del sequence.tokens[prompt - 1 + length :]
        self.controller.release(sequence)
        return (length - 1) * PLAIN / (self.now - began)


def best_chain(acceptance, free_rows, seconds=0.004):
    """By the closed form for a chain of k guesses."""
    return max(
        (1 - acceptance ** (k + 1)) / (1 - acceptance) / (max(1, (k + 1) / free_rows) + k * seconds / PLAIN)
        for k in range(30)
    )


@pytest.mark.parametrize("free_rows", [2, 6, 14])
@pytest.mark.parametrize("acceptance", [0.4, 0.8, 0.95])
def test_it_is_as_fast_as_the_best_fixed_chain(acceptance, free_rows):
    world = World(free_rows, first=acceptance)
    world.speed_up(50)
    assert world.speed_up(500) > 0.93 * best_chain(acceptance, free_rows)


def test_an_unsure_drafter_gets_a_wide_tree_that_beats_any_chain():
    world = World(first=0.45, second=0.35)
    world.speed_up(50)
    assert world.speed_up(400) > 1.2 * best_chain(0.45, 6)
    assert world.drafts[0].tree.parents.count(0) == 2


def test_it_backs_off_from_a_confident_but_wrong_drafter_and_returns_when_that_changes():
    world = World(first=0.0, seconds=0.01)
    world.speed_up(100)
    assert world.speed_up(300) > 0.985
    assert "the drafter would not pay" in {world.step() and world.drafts[0].backoff for _ in range(3)}
    world.model.first = 0.85
    world.speed_up(150)
    assert world.speed_up(200) > 0.9 * best_chain(0.85, 6, 0.01)


def test_a_drafter_as_slow_as_the_target_is_not_used():
    world = World(first=0.95, seconds=PLAIN)
    assert world.speed_up(300) > 0.985


def test_a_batch_that_fills_the_arithmetic_gets_no_guesses_until_it_shrinks():
    world = World(batch=32, first=0.8)
    assert world.speed_up(50) > 0.985
    assert {draft.backoff for draft in world.drafts} == {"extra rows cost too much"}
    del world.sequences[1:]
    assert world.speed_up(100) > 2


def test_a_small_batch_shares_the_free_rows():
    world = World(batch=2, first=0.8)
    assert world.speed_up(200) > 2
    assert [len(draft.tree) for draft in world.drafts] == [3, 3]


def test_a_long_prompt_is_read_only_for_an_answer_that_can_repay_it():
    short, long = (World(prompt=1500, room=room, first=0.8, least=1500) for room in (7, 500))
    short.speed_up(6)
    long.speed_up(50)
    assert short.model.passes == 0 < long.model.passes


@pytest.mark.parametrize("least", [96, 300], ids=["shortens", "reads all"])
@pytest.mark.parametrize("seconds", [0.01, 0.04], ids=["sibling", "copy"])
@pytest.mark.parametrize("lengths", [[8], [8, 14, 25], [8, 96, 96, 96, 96]])
def test_short_answers_are_no_slower_for_a_drafter_that_must_read_their_prompts(lengths, seconds, least):
    world = World(first=0.9, seconds=seconds, least=least)
    times = {length: [] for length in lengths}
    for length in lengths * 6:
        times[length].append(1 / world.answer(300, length))
    assert max(sum(each) / len(each) for each in times.values()) < 1 / 0.97


def test_long_answers_get_a_dear_drafter_from_their_first_step():
    world = World(first=0.9, seconds=0.04, least=100)
    speed_ups = [world.answer(100, 200) for _ in range(4)]
    assert speed_ups[0] > 1.1 and min(speed_ups[1:]) > 0.85 * best_chain(0.9, 6, 0.04)
    world.sequences, passes = [sequence_of(range(100))], world.model.passes
    world.step()
    assert world.model.passes > passes


def test_guesses_beside_a_prompt_get_the_same_work_done_sooner():
    def seconds(guessing):
        world = World(free_rows=12, first=0.85, seconds=0.002)
        world.speed_up(50)
        began = world.now
        tokens = sum(world.step(prompt_rows=24, max_nodes=62 * guessing) for _ in range(100))
        while tokens < 600:
            tokens += world.step()
        return world.now - began

    assert seconds(guessing=True) < 0.97 * seconds(guessing=False)


def test_no_first_token_waits_for_guesses_that_cost_more_than_they_bring():
    world = World(free_rows=2, first=0.6)
    for _ in range(300):
        world.step(prompt_rows=64)
    assert (world.model.passes, world.drafts[0].backoff) == (0, "a first token was waiting")


def test_a_suspended_pass_changes_no_decision():
    steady, stalled = World(first=0.8), World(first=0.8)
    for world, stall in ((steady, 0), (stalled, 600)):
        world.speed_up(30)
        world.step(stall)
    assert stalled.speed_up(30) == pytest.approx(steady.speed_up(30))


def test_it_follows_a_machine_whose_rows_have_become_dear():
    world = World(free_rows=14, first=0.8)
    world.speed_up(50)
    world.free_rows = 3
    world.speed_up(300)
    assert world.speed_up(300) > 0.9 * best_chain(0.8, 3)


def test_lookup_spares_the_model_where_it_is_sure():
    alone, merged = (World(first=0.8, prompt=100, period=40, lookup=lookup) for lookup in (False, True))
    assert merged.speed_up(100) > 1.5 * alone.speed_up(100)
    assert merged.model.passes < alone.model.passes / 10


@pytest.mark.parametrize(("max_nodes", "max_depth"), [(2, 62), (62, 2)])
def test_trees_stay_within_their_slots_and_depth(max_nodes, max_depth):
    world = World(first=0.9, second=0.09)
    for _ in range(20):
        world.step(max_nodes=max_nodes, max_depth=max_depth)
        tree = world.drafts[0].tree
        assert 0 < len(tree) - 1 <= max_nodes
        assert max(map(len, tree.paths)) <= max_depth


def test_it_drafts_again_when_rows_have_become_free_again():
    world = World(free_rows=1, first=0.8)
    assert world.speed_up(100) > 0.98
    world.free_rows = 8
    world.speed_up(1500)
    assert world.speed_up(200) > 0.9 * best_chain(0.8, 8)


def test_a_drafter_that_was_measured_on_a_busy_machine_gets_its_chance():
    world = World(first=0.8, seconds=0.01)
    world.model.cost = PassCost(machine(0.08, 6))
    world.speed_up(2000)
    assert world.speed_up(200) > 0.9 * best_chain(0.8, 6, 0.01)


def test_a_useless_model_gets_no_credit_for_what_lookup_foresees():
    world = World(first=0.0, seconds=0.02, prompt=100, lookup=True)
    world.text = lambda position: position % 40 if random.Random(position).random() < 0.7 else 100 + position
    world.speed_up(150)
    passes = world.model.passes
    assert world.speed_up(200) > 1.3
    assert world.model.passes - passes < 20


def test_hopeless_hot_requests_do_not_slow_the_next_cool_one():
    world = World(first=0.0, seconds=0.01)
    world.sequences = [sequence_of(range(20), temperature=2)]
    world.speed_up(150)
    world.sequences, world.model.first = [sequence_of(range(20), temperature=0)], 0.85
    assert world.speed_up(40) > 1.8


def test_rows_past_the_largest_pass_measured_are_never_free():
    cost = PassCost({1: 0.1, 16: 0.3, 24: 0.6, 32: 0.6})
    assert cost.rows(128) > 3 * cost.rows(32)


@pytest.mark.parametrize("keep_grown", [True, False])
def test_under_the_rejection_rule_no_node_is_pruned_once_its_children_are_drawn(keep_grown):
    world = World(free_rows=5, first=0.7, second=0.2, seconds=0.0005, keep_grown=keep_grown)
    pruned = 0
    for _ in range(50):
        world.model.asked.clear()
        world.step()
        pruned += len(world.model.asked - set(world.drafts[0].tree.paths))
    assert (pruned == 0) == keep_grown


def test_fast_answers_before_it_do_not_put_off_reading_a_prompt_that_repays_it():
    world = World(free_rows=12, first=0.9, seconds=0.012)
    requests = [(20, 48), (400, 48), (100, 16), (600, 96), (300, 8)]
    rounds = [[world.answer(prompt, length, room=length) for prompt, length in requests] for _ in range(12)]
    assert statistics.harmonic_mean([speed_ups[2] for speed_ups in rounds]) > 1.9


def beside(head, **model):
    """A world whose model has a head beside it, if any. Both fail at the same hard tokens, as real drafters do."""
    world = World(**model)
    world.luck = lambda position: random.Random(position).random()
    if head:
        quick = Model(world, seconds=0.001, **head)
        quick.backlog = lambda sequence, allowance: 0
        world.controller = Controller([quick, world.model], world.measure, clock=lambda: world.now)
    return world


def test_a_weak_head_takes_nothing_from_a_good_model():
    both, alone = (beside(head, first=0.75) for head in ({"first": 0.5, "claims": (0.5, 0.05)}, None))
    assert both.speed_up(1000) >= 0.98 * alone.speed_up(1000)
    assert both.model.passes >= 0.8 * alone.model.passes


def test_a_model_reads_no_prompt_where_a_head_saves_more():
    world = beside({"first": 0.8}, first=0.7, seconds=0.008)
    for _ in range(10):
        world.answer(prompt=100, length=100)
    assert len(world.model.read) <= 3


def test_an_answer_past_the_short_ones_is_expected_to_run_like_the_long_ones():
    world = World(first=0.7, seconds=0.02)
    for length in (96, 20, 96, 20):
        world.answer(prompt=100, length=length, room=95)
    assert world.controller._lengths.expected(sequence_of([1] * 130, written=30, room=66)) == 66
