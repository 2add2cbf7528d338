"""Who waits for whom, on a simulated clock."""

from collections import deque

import pytest

from forerun.config import EngineConfig, SamplingParams
from forerun.paging.layout import CacheSizes
from forerun.scheduler import Scheduler
from forerun.step import Admission, SequenceResult, StepResult, WorkerInfo

LONG, SHORT = [1] * 4000, [2] * 20


def scheduler_for(gpu=False, weight_bytes=1):
    """With the arithmetic of SmolLM2-135M."""
    info = WorkerInfo(CacheSizes(10_000), 8192, (), "any", weight_bytes, 0, 1, 212_000_000, 69_000, fast_prefill=gpu)
    return Scheduler(EngineConfig(model="simulated"), info)


def add(scheduler, number, prompt, answer=1):
    scheduler.add(Admission(number, prompt, len(prompt), len(prompt) + answer, SamplingParams(), 0, 0, frozenset()))


def seconds(chunks):
    """Roughly a pass of SmolLM2-135M on two cores: the weights, then attention."""
    rows = sum(chunk.count for chunk in chunks)
    return max(0.016, 0.004 + 0.0018 * rows) + sum(chunk.start * (2e-6 + 1e-6 * chunk.count) for chunk in chunks)


def waits(*arrivals, answer=1):
    """The time to the first token for each (time, prompt). They are in order of time."""
    scheduler, coming, firsts, now = scheduler_for(), deque(enumerate(arrivals)), {}, 0.0
    while len(firsts) < len(arrivals):
        if scheduler.idle:
            now = max(now, coming[0][1][0])
        while coming and coming[0][1][0] <= now:
            number, (_, prompt) = coming.popleft()
            add(scheduler, number, prompt, answer)
        chunks = scheduler.schedule().chunks
        now += seconds(chunks) if chunks else 0
        results = [SequenceResult(chunk.sequence_id) for chunk in chunks]
        for chunk, result in zip(chunks, results, strict=True):
            arrived, prompt = arrivals[chunk.sequence_id]
            if chunk.start + chunk.count >= len(prompt):
                result.tokens.append(0)
                firsts.setdefault(chunk.sequence_id, now - arrived)
        scheduler.update(StepResult(results))
        for chunk in chunks:
            if chunk.start + chunk.count + 1 == len(arrivals[chunk.sequence_id][1]) + answer:
                scheduler.remove(chunk.sequence_id)
    return [firsts[number] for number in range(len(arrivals))]


def test_a_short_request_behind_a_long_prompt_waits_little_and_delays_it_little():
    [idle], [alone] = waits((0, SHORT)), waits((0, LONG))
    for part in range(40):
        long, short = waits((0, LONG), (alone * part / 40, SHORT), answer=64)
        assert short <= 4 * idle
        assert long <= 1.1 * alone


def test_a_long_prompt_keeps_half_the_time_under_a_flood_of_short_ones():
    [alone] = waits((0, LONG))
    flood = [(number * 0.03, [number] * 20) for number in range(2, 1500)]
    assert waits((0, LONG), *flood)[0] <= 2.2 * alone


def test_long_prompts_are_read_one_after_another_and_a_short_one_passes_them_all():
    [idle], [alone] = waits((0, SHORT)), waits((0, LONG))
    first, second, short = waits((0, LONG), (0, [3] * 4000), (1, SHORT))
    assert first <= 1.01 * alone and second <= 2.01 * alone
    assert short <= 4 * idle


def test_a_short_request_passes_the_samples_that_await_a_long_prompt():
    [idle] = waits((0, SHORT))
    assert waits(*[(0, LONG)] * 80, (0, SHORT))[-1] <= 4 * idle


def test_a_prefix_that_a_short_request_awaits_is_read_at_once():
    system = [4] * 32
    [idle] = waits((0, system + SHORT))
    assert waits((0, LONG), (0, system + LONG), (1, system + SHORT))[-1] <= 4 * idle


@pytest.mark.parametrize(
    ("machine", "length", "count"),
    [({}, 256, 256), ({}, 257, 48), ({"weight_bytes": 3}, 257, 144), ({"gpu": True}, 4000, 256)],
)
def test_only_a_long_prompt_on_a_cpu_goes_in_short_steps_and_experts_lengthen_them(machine, length, count):
    scheduler = scheduler_for(**machine)
    add(scheduler, 0, [1] * length)
    assert [chunk.count for chunk in scheduler.schedule().chunks] == [count]


def test_on_a_gpu_a_long_prompt_fills_the_step_after_a_short_one():
    scheduler = scheduler_for(gpu=True)
    add(scheduler, 0, LONG)
    add(scheduler, 1, SHORT)
    assert [(chunk.sequence_id, chunk.count) for chunk in scheduler.schedule().chunks] == [(1, 20), (0, 236)]


def test_a_long_step_scores_few_rows_of_prompts_and_reads_the_others_whole():
    info = WorkerInfo(CacheSizes(10_000), 8192, (), "cuda", 1, 0, 1, 212_000_000, 69_000, fast_prefill=True)
    scheduler = Scheduler(EngineConfig(model="simulated", max_num_batched_tokens=8192), info)
    add(scheduler, 0, [3] * 150)
    for number in (1, 2):
        params = SamplingParams(prompt_logprobs=1)
        scheduler.add(Admission(number, [number] * 200, 200, 201, params, 0, 0, frozenset()))
    assert [chunk.count for chunk in scheduler.schedule().chunks] == [150, 200, 56]
