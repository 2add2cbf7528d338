from dataclasses import replace

from pytest import approx

from forerun.bench.costs import Gains, StepCosts, fit_costs, fit_gains
from forerun.bench.steps import Step
from forerun.paging.layout import CacheSizes
from forerun.step import WorkerInfo

INFO = WorkerInfo(CacheSizes(64), 512, (), "cpu", 0, 0, pass_bytes=1000, pass_flops=1000)


def decode(sequences, seconds, tokens_each=1):
    return Step([(1, 0)] * sequences, True, sequences * tokens_each, seconds)


def test_costs_follow_the_steps_and_drop_a_stalled_one():
    steps = [decode(1, 0.1), decode(1, 0.1), decode(1, 60), decode(8, 0.1), decode(32, 0.4)]
    costs = fit_costs(steps, INFO, full=(1, 0))
    assert [costs.step([(rows, 0)]) for rows in (1, 4, 20, 64)] == approx([0.1, 0.1, 0.25, 0.8])
    assert costs.step([(1, 1000)]) == approx(0.2)  # as many bytes of keys as of weights


def test_keys_past_the_window_cost_only_the_full_layers():
    info = replace(INFO, cache=CacheSizes(64, window=100, window_pages=64))
    costs = fit_costs([decode(1, 0.1)], info, full=(1, 0), sliding=(5, 0))
    assert [costs.step([(1, context)]) for context in (100, 1000)] == approx([0.1 + 0.01 + 0.05, 0.1 + 0.1 + 0.05])


def test_gains_are_against_the_plain_steps_that_ran_beside_them():
    costs = StepCosts([1, 8], [0.1, 0.1])
    speculative = [decode(1, 0.3, 3)] * 4 + [Step([(50, 0)], False, 1, 9)] * 4 + [decode(8, 0.1, 5)]
    gains = fit_gains(speculative, [decode(1, 0.2)], costs)
    assert (gains.sequences, gains.tokens, gains.stretch) == ([1], [3], [approx(1.5)])
    assert fit_gains(speculative[1:], [], costs) is None


def test_no_gain_is_claimed_far_past_the_largest_batch_that_was_timed():
    gains = Gains([1, 4], [3, 2], [1.5, 1.2])
    assert [gains.at(n) for n in (1, 4, 8, 64)] == [(3, 1.5), (2, 1.2), (1, 1), (1, 1)]
