import random

import pytest

from forerun.config import EngineConfig, SamplingParams
from forerun.paging.layout import CacheSizes, pages_for
from forerun.scheduler import Scheduler
from forerun.step import MAX_GUESSES, Admission
from tests.simulated import SimulatedExecutor, plain_text


class Simulation:
    def __init__(self, pages=64, depth=0, **config):
        self.executor = SimulatedExecutor(pages, depth)
        self.scheduler = Scheduler(EngineConfig(model="simulated", **config), self.executor.info)
        self.admissions = {}
        self.written = {}
        self.stop_strings = {}
        """After how many tokens the engine finds one in a sequence's answer."""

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
        stopped = []
        for chunk, outcome in zip(plan.chunks, result.sequences, strict=True):
            written = self.written[outcome.sequence_id]
            end = self.stop_strings.get(outcome.sequence_id)
            if end is not None and len(written) + len(outcome.tokens) >= end:
                del outcome.tokens[end - len(written) :]
                stopped.append(outcome.sequence_id)
            written += outcome.tokens
            admission = self.admissions[outcome.sequence_id]
            only_scored = chunk.start + chunk.count == admission.max_length
            ended = written and admission.finish_reason(written[-1], admission.prompt_length + len(written))
            if ended or only_scored or outcome.error:
                stopped.append(outcome.sequence_id)
        self.scheduler.update(result)
        for number in stopped:
            self.scheduler.remove(number)
        self.scheduler.check_no_leak()
        return plan

    def finish(self):
        while not self.scheduler.idle:
            plan = self.step()
            assert plan.chunks or plan.released

    def spans(self):
        return [(chunk.sequence_id, chunk.start, chunk.count) for chunk in self.step().chunks]


def random_sizes(draw, budget, sliding, recurrent):
    sizes = CacheSizes(draw.choice([11, 12, 16, 100]))
    if sliding:
        window = draw.choice([1, 16, 17, 40, 70])
        least = min(sizes.pages, pages_for(window + budget + MAX_GUESSES) + 1)
        sizes = sizes._replace(window=window, window_pages=draw.choice([least, least, sizes.pages]))
    if recurrent:
        sizes = sizes._replace(states=draw.choice([1, 3, 10, 10, 10]), saved_states=draw.choice([0, 1, 2, 5, 30]))
    return sizes


def random_run(seed, sliding, recurrent):
    draw = random.Random(seed)
    budget, most_running = draw.choice([3, 7, 40, 256] * 3 + [1]), draw.choice([1, 3, 64, 64, 64])
    simulation = Simulation(
        pages=random_sizes(draw, budget, sliding, recurrent),
        depth=draw.choice([0, 3, None]),
        max_num_batched_tokens=budget,
        max_num_seqs=most_running,
        enable_prefix_caching=draw.random() < 0.8,
    )
    stems = [[draw.randrange(50) for _ in range(100)] for _ in range(2)]
    lengths = draw.choice([[1, 15, 16, 17, 32, 33, 60, 100], [1, 15, 17, 33]])
    aborted = set()
    for _ in range(10):
        prompt = draw.choice(stems)[: draw.choice(lengths)] + [7] * draw.randrange(2)
        if simulation.admissions and draw.random() < 0.3:  # The next turn of a conversation.
            earlier = draw.choice(list(simulation.admissions))
            prompt = [*simulation.admissions[earlier].tokens, *simulation.written[earlier], 1][:110]
        number = simulation.add(
            prompt, draw.choice([1, 9, 40, 63, 63]), draw.choice([(), (5,)]), speculate=draw.random() < 0.8
        )
        if draw.random() < 0.3:
            simulation.stop_strings[number] = draw.randrange(1, 40)
        for _ in range(draw.choice([0, 0, 0, 5, 20])):
            simulation.step()
        if draw.random() < 0.15:
            victim = draw.choice(list(simulation.admissions))
            simulation.scheduler.remove(victim)
            aborted.add(victim)
        if draw.random() < 0.05:
            simulation.scheduler.pools.clear_cache()
    simulation.finish()

    for number, admission in simulation.admissions.items():
        written, expected = simulation.written[number], plain_text(admission)[: simulation.stop_strings.get(number)]
        assert written == (expected[: len(written)] if number in aborted else expected), seed
    for plan in simulation.executor.plans:
        assert sum(chunk.count for chunk in plan.chunks) <= budget
        assert len(plan.chunks) <= most_running
    assert not any(pool.used for pool in simulation.scheduler.pools)
    assert not simulation.executor.known
    return simulation.scheduler


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("sliding", [False, True])
def test_random_loads_write_the_plain_text_within_budget_and_free_every_pool(sliding, recurrent):
    schedulers = [random_run(seed, sliding, recurrent) for seed in range(40)]
    assert sum(scheduler.preemptions > 0 for scheduler in schedulers) >= 3
    assert sum(scheduler.prefix_cache_hits > 0 for scheduler in schedulers) >= 15


def test_prompts_share_a_budget_that_shrinks_while_another_decodes():
    simulation = Simulation(max_num_batched_tokens=200)
    simulation.add([1] * 190)
    simulation.add([2] * 180, new_tokens=3)
    assert simulation.spans() == [(1, 0, 180), (0, 0, 20)]
    assert simulation.spans() == [(1, 180, 1), (0, 20, 64)]
    assert simulation.spans() == [(1, 181, 1), (0, 84, 64)]
    assert simulation.spans() == [(0, 148, 42)]


def test_the_worker_hears_of_a_sequence_only_with_its_first_chunk():
    simulation = Simulation(max_num_batched_tokens=20)
    for number in range(3):
        simulation.add([number] * 20)
    assert [admission.sequence_id for admission in simulation.step().admitted] == [0]
    simulation.scheduler.remove(2)
    assert simulation.step().released == []


def test_a_sequence_that_awaits_a_prefix_is_not_held_up_by_a_later_one_that_does_not_fit():
    simulation = Simulation(pages=10)
    for prompt in range(40), range(41), [7] * 140:
        simulation.add(prompt)
    assert simulation.spans() == [(0, 0, 40)]
    assert simulation.spans() == [(0, 40, 1), (1, 32, 9)]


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
    assert simulation.scheduler.pools.pages.free == 63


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
    lookups = []
    monkeypatch.setattr(simulation.scheduler.pools, "match", lambda digests: lookups.append(digests) or (0, 0))
    simulation.finish()
    assert len(lookups) == 1


def test_the_pages_of_a_failed_chunk_are_not_cached():
    simulation = Simulation()
    simulation.executor.next_token = lambda admission, text: 1 / 0
    simulation.add(range(40))
    simulation.finish()
    simulation.add(range(40))
    assert simulation.spans() == [(1, 0, 40)]


@pytest.mark.parametrize("pool", ["pages", "window_pages", "states", "saved_states"])
def test_a_leak_in_any_pool_is_noticed(pool):
    scheduler = Simulation(CacheSizes(8, 16, 8, 2, 2)).scheduler
    getattr(scheduler.pools, pool).allocate(1)
    with pytest.raises(RuntimeError, match="1 references, but sequences hold 0"):
        scheduler.check_no_leak()


def starts(simulation, *prompts, new_tokens=1):
    """Run the prompts one after another, and say where each began."""
    found = []
    for prompt in prompts:
        simulation.add(prompt, new_tokens)
        found.append(simulation.step().chunks[0].start)
        simulation.finish()
    return found


def test_a_window_takes_pages_chunk_by_chunk_and_returns_those_that_fell_out():
    simulation = Simulation(CacheSizes(64, window=32, window_pages=9), max_num_batched_tokens=32)
    simulation.add(range(500), new_tokens=100)
    held = set()
    while simulation.scheduler.running or not held:
        simulation.step()
        held.add(simulation.scheduler.pools.window_pages.used)
    assert max(held) == 3
    assert simulation.scheduler.preemptions == 0


def test_sequences_that_outgrow_the_window_pool_are_preempted_and_all_finish():
    simulation = Simulation(CacheSizes(100, window=64, window_pages=10), depth=3, max_num_batched_tokens=16)
    for number in range(4):
        simulation.add([number] * 4, new_tokens=150)
    simulation.finish()
    assert simulation.scheduler.preemptions > 0
    assert simulation.written == {number: plain_text(each) for number, each in simulation.admissions.items()}


def test_a_system_prompt_longer_than_the_window_still_hits():
    simulation = Simulation(CacheSizes(64, window=32, window_pages=24), max_num_batched_tokens=32)
    system = list(range(160))
    assert starts(simulation, system + [1] * 100, system + [2] * 100) == [0, 160]


def test_a_hit_needs_only_the_last_window_of_its_window_pages():
    simulation = Simulation(CacheSizes(64, window=32, window_pages=9), max_num_batched_tokens=32)
    text = list(range(400))
    assert starts(simulation, text, [*text, 1], [*text[:100], 1]) == [0, 400, 0]


def test_usage_is_that_of_the_fullest_pool():
    simulation = Simulation(CacheSizes(64, window=32, window_pages=10), max_num_batched_tokens=32)
    simulation.add(range(32))
    simulation.step()
    pool = simulation.scheduler.pools.fullest
    assert (pool.used, pool.count) == (2, 10)


def test_no_more_sequences_run_than_there_are_state_slots():
    simulation = Simulation(CacheSizes(64, states=2))
    for number in range(3):
        simulation.add([number] * 5)
    assert [chunk.state.own for chunk in simulation.step().chunks] == [0, 1]
    simulation.finish()
    assert len(simulation.written[2]) == 4


@pytest.mark.parametrize(("saved_states", "expected"), [(4, [0, 80, 0]), (0, [0, 0, 0])])
def test_a_hit_is_only_as_long_as_a_saved_state_allows(saved_states, expected):
    simulation = Simulation(CacheSizes(64, states=1, saved_states=saved_states))
    assert starts(simulation, range(100), range(110), range(70)) == expected


@pytest.mark.parametrize("dropped", [2, 4, 16])
def test_a_second_turn_that_lacks_the_end_of_the_first_prompt_hits_to_within_two_pages(dropped):
    """As where a template opens an answer with <think>, and leaves that out of earlier turns."""
    for length in range(100, 116):
        simulation, shared = Simulation(CacheSizes(64, states=1, saved_states=3)), length - dropped
        _, hit = starts(simulation, range(length), [*range(shared), *range(200, 240)])
        assert shared - 32 < hit <= shared


def test_a_state_is_saved_where_two_prompts_part_so_that_the_third_hits():
    simulation = Simulation(CacheSizes(64, states=1, saved_states=4))
    assert starts(simulation, *([*range(80), *[user] * 40] for user in range(3))) == [0, 0, 80]


def test_prompts_that_arrive_together_wait_for_a_state_that_is_coming():
    simulation = Simulation(CacheSizes(64, states=4, saved_states=4), max_num_batched_tokens=32)
    for _ in range(4):
        simulation.add(range(100), new_tokens=1)
    simulation.finish()
    assert simulation.executor.rows == 100 + 3 * 4


@pytest.mark.parametrize("depth", [0, 5])
def test_an_answer_keeps_its_last_state_without_evicting_its_prompts(depth):
    simulation = Simulation(CacheSizes(64, states=1, saved_states=3), depth)
    starts(simulation, range(20), new_tokens=100)
    assert starts(simulation, range(20), [*range(20), *simulation.written[0], 1]) == [16, 112]


def test_a_state_past_a_stop_string_is_not_cached():
    simulation = Simulation(CacheSizes(64, states=1, saved_states=3), depth=19)
    number = simulation.add(range(20), new_tokens=100)
    simulation.stop_strings[number] = 13
    simulation.finish()
    assert starts(simulation, [*range(20), *simulation.written[number], 1]) == [16]
