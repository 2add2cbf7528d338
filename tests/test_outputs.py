from collections import Counter

from forerun.outputs import Logprob, RequestOutput, SpeculationStats, Update


def test_updates_of_interleaved_samples_fold_into_one_output():
    output = RequestOutput.start([1, 2], n=2)
    output.add(Update(1, "a", [5], logprobs=[{5: Logprob(-1.0, 2, "a"), 9: Logprob(-0.5, 1, "z")}], time=1.0))
    output.add(Update(0, "x", [7], finish_reason="length", time=2.0))
    assert not output.finished
    output.add(Update(1, "b", [6], logprobs=[{6: Logprob(-2.0, 1, "b")}], finish_reason="stop", time=3.0))
    assert [(each.text, each.token_ids, each.finish_reason, each.cumulative_logprob) for each in output.outputs] == [
        ("x", [7], "length", None),
        ("ab", [5, 6], "stop", -3.0),
    ]
    assert (output.finished, output.metrics.first_token_time, output.metrics.finished_time) == (True, 1.0, 3.0)


def test_speculation_counts_add_up_without_changing_their_terms():
    first = SpeculationStats(4, 1, 1, drafted_by_depth=Counter({1: 3, 2: 1}))
    second = SpeculationStats(1, 1, 2, drafted_by_depth=Counter({1: 1}), backoffs=Counter(batch=1))
    total = sum([first, second])
    assert total == SpeculationStats(5, 2, 3, drafted_by_depth=Counter({1: 4, 2: 1}), backoffs=Counter(batch=1))
    assert total.acceptance_rate == 0.4
    assert first.drafted_by_depth == {1: 3, 2: 1}
