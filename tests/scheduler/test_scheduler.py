import itertools
import random

import pytest

from forerun.config import EngineConfig, SamplingParams
from forerun.scheduler import Scheduler
from forerun.step import MAX_GUESSES, Admission
from tests.simulated import SimulatedExecutor, plain_text


class Simulation:
    def __init__(self, pages=64, depth=0, **config):
        self.executor = SimulatedExecutor(pages, depth)
        self.scheduler = Scheduler(EngineConfig(model="simulated", **config), self.executor.info)
        self.admissions = {}
        self.written = {}

    def add(self, prompt, new_tokens=4, stop_tokens=(), **params):
        number = len(self.admissions)
        length = len(prompt)
        self.admissions[number] = Admission(
            number,
            list(prompt),
            length,
            length + new_tokens,
            SamplingParams(**params),
            0,
            number,
            frozenset(stop_tokens),
        )
        self.written[number] = []
        self.scheduler.add(self.admissions[number])
        return number

    def step(self):
        plan = self.scheduler.schedule()
        result = self.executor.run(plan)
        self.scheduler.update(result)
        self.scheduler.check_no_leak()
        for outcome in result.sequences:
            self.written[outcome.sequence_id] += outcome.tokens
        return plan

    def finish(self):
        while not self.scheduler.idle:
            plan = self.step()
            assert plan.chunks or plan.released

    def spans(self):
        return [(chunk.sequence_id, chunk.start, chunk.count) for chunk in self.step().chunks]


def random_run(seed):
    draw = random.Random(seed)
    budget, most_running = draw.choice([1, 7, 40, 256]), draw.choice([1, 3, 64])
    simulation = Simulation(
        pages=draw.choice([8, 9, 12, 100]),
        depth=draw.choice([0, 3, None]),
        max_num_batched_tokens=budget,
        max_num_seqs=most_running,
        enable_prefix_caching=draw.random() < 0.7,
    )
    stems = [[draw.randrange(50) for _ in range(60)] for _ in range(2)]
    aborted = set()
    for _ in range(10):
        prompt = draw.choice(stems)[: draw.choice([1, 15, 16, 17, 32, 33, 60])] + [7] * draw.randrange(2)
        simulation.add(prompt, draw.randrange(1, 64), draw.choice([(), (5,)]), speculate=draw.random() < 0.8)
        for _ in range(draw.choice([0, 0, 5])):
            simulation.step()
        if draw.random() < 0.15:
            victim = draw.choice(list(simulation.admissions))
            simulation.scheduler.remove(victim)
            aborted.add(victim)
        if draw.random() < 0.05:
            simulation.scheduler.pool.clear_cache()
    simulation.finish()

    for number, admission in simulation.admissions.items():
        written, expected = simulation.written[number], plain_text(admission)
        assert written == (expected[: len(written)] if number in aborted else expected), seed
    for plan in simulation.executor.plans:
        assert sum(chunk.count for chunk in plan.chunks) <= budget
        assert len(plan.chunks) <= most_running
    assert simulation.scheduler.pool.free == simulation.scheduler.pool.count
    assert not simulation.executor.known
    return simulation.scheduler


def test_random_loads_write_the_plain_text_within_budget_and_free_every_page():
    schedulers = [random_run(seed) for seed in range(150)]
    assert sum(scheduler.preemptions > 0 for scheduler in schedulers) > 10
    assert sum(scheduler.prefix_cache_hits > 0 for scheduler in schedulers) > 50


def test_a_long_prompt_goes_in_chunks_that_shrink_while_another_decodes():
    simulation = Simulation(max_num_batched_tokens=100)
    simulation.add([1] * 120, new_tokens=3)
    simulation.add([2] * 300)
    assert simulation.spans() == [(0, 0, 100)]
    assert simulation.spans() == [(0, 100, 20), (1, 0, 80)]
    assert simulation.spans() == [(0, 120, 1), (1, 80, 64)]
    assert simulation.spans() == [(0, 121, 1), (1, 144, 64)]
    assert simulation.spans() == [(1, 208, 92)]


@pytest.mark.parametrize(("length", "start"), [(16, 0), (17, 16), (32, 16), (33, 32)])
def test_a_prefix_hit_leaves_a_token_to_compute(length, start):
    simulation = Simulation()
    simulation.add(range(length))
    simulation.finish()
    simulation.add(range(length))
    assert simulation.spans() == [(1, start, length - start)]


def test_the_next_turn_of_a_conversation_reuses_the_answer_too():
    simulation = Simulation(depth=5)
    simulation.add(range(10), new_tokens=30)
    simulation.finish()
    simulation.add([*range(10), *simulation.written[0], 1])
    assert simulation.spans() == [(1, 32, 9)]


def test_a_prompt_that_is_scored_is_computed_whole():
    simulation = Simulation()
    simulation.add(range(40))
    simulation.finish()
    simulation.add(range(40), new_tokens=0, max_tokens=0, prompt_logprobs=0)
    assert simulation.spans() == [(1, 0, 40)]
    assert simulation.scheduler.running == 0


def test_sequences_that_arrive_together_compute_their_shared_prefix_once():
    simulation = Simulation()
    for last in range(4):
        simulation.add([*range(48), last], new_tokens=1)
    simulation.finish()
    assert simulation.executor.rows == 48 + 4
    assert (simulation.scheduler.prefix_cache_queries, simulation.scheduler.prefix_cache_hits) == (4 * 49, 3 * 48)


def test_the_youngest_is_preempted_and_resumes_before_newer_arrivals():
    simulation = Simulation(pages=4, enable_prefix_caching=False)
    for number in range(3):
        simulation.add([number] * 16, new_tokens=40)
    simulation.finish()
    order = [admission.sequence_id for plan in simulation.executor.plans for admission in plan.admitted]
    assert order[:3] == [0, 1, 1]
    assert order.count(0) == 1


@pytest.mark.parametrize(("depth", "speculate", "spare"), [(3, True, MAX_GUESSES), (3, False, 0), (0, True, 0)])
def test_spare_slots_go_only_to_sequences_that_decode_and_may_speculate(depth, speculate, spare):
    simulation = Simulation(depth=depth)
    simulation.add(range(5), new_tokens=20, speculate=speculate)
    assert [simulation.step().chunks[0].spare for _ in range(2)] == [0, spare]
    assert simulation.scheduler.pool.free == 63


def test_scarce_spare_pages_are_shared_and_taken_from_no_newcomer():
    simulation = Simulation(pages=7, depth=1)
    for number in range(2):
        simulation.add([number] * 7, new_tokens=20)
    simulation.step()
    simulation.add([2] * 48)
    assert [(chunk.count, chunk.spare) for chunk in simulation.step().chunks] == [(1, 24), (1, 24), (48, 0)]
    assert simulation.scheduler.preemptions == 0


def test_a_sequence_that_waits_for_pages_is_not_looked_up_at_every_step(monkeypatch):
    simulation = Simulation(pages=8)
    simulation.add([1] * 50, new_tokens=30)
    simulation.add([2] * 100)
    simulation.step()
    lookups = itertools.count()
    monkeypatch.setattr(simulation.scheduler.pool, "match", lambda tokens: next(lookups) * [])
    simulation.finish()
    assert next(lookups) == 1


def test_the_pages_of_a_failed_chunk_are_not_cached():
    simulation = Simulation()
    simulation.executor.next_token = lambda admission, text: 1 / 0
    simulation.add(range(40))
    simulation.finish()
    assert simulation.scheduler.pool.match(range(40)) == []


def test_a_leaked_page_is_noticed():
    scheduler = Simulation().scheduler
    scheduler.pool.allocate(1)
    with pytest.raises(RuntimeError, match="63 are free but 0 are held"):
        scheduler.check_no_leak()
