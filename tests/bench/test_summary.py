from pytest import approx

from forerun.bench import Run, summarize
from forerun.files import Row
from forerun.outputs import CompletionOutput, RequestMetrics, RequestOutput, SpeculationStats


def output(tokens, first, end, **stats):
    sample = CompletionOutput(0, token_ids=list(tokens))
    return RequestOutput(
        "0", None, [1], [sample], speculation=SpeculationStats(**stats), metrics=RequestMetrics(0.0, first, end)
    )


def run(mode, task, *outputs, repeat=0):
    return Run(mode, repeat, ord(task), [Row(1, task, task, {})] * len(outputs), list(outputs))


def test_speed_is_later_tokens_over_later_time_summed_over_prompts():
    summaries = summarize(
        [
            run("plain", "a", output(range(11), 1, 11, passes=11)),
            run("fast", "a", output(range(11), 2, 4, passes=3, drafted=10, accepted=8)),
            run("fast", "b", output(range(31), 4, 22, passes=19, drafted=30, accepted=12)),
            run("plain", "b", output(range(31), 3, 33, passes=31)),
        ]
    )
    assert [(each.task, each.speed_up) for each in summaries if each.mode == "fast"] == [
        ("a", 5),
        ("b", approx(30 / 18)),
        (None, 2),
    ]
    overall = summaries[-1]
    assert (overall.tokens_per_second, overall.acceptance, overall.tokens_per_pass) == (2, 0.5, 2)
    assert (overall.first_token_seconds, overall.first_token_ratio, overall.differing) == (3, 1.5, [])


def test_a_batch_counts_its_time_once():
    [summary] = summarize([run("plain", "a", output(range(11), 1, 5), output(range(11), 2, 6))])
    assert (summary.tokens_per_second, summary.overall_tokens_per_second) == (4, approx(22 / 6))


def test_answers_of_one_token_have_no_speed():
    [summary] = summarize([run("plain", "a", output([5], 1, 1, passes=1))])
    assert (summary.tokens_per_second, summary.speed_up, summary.tokens_per_pass) == (None, None, None)


def test_a_text_that_differs_in_one_repeat_is_found():
    plain, fast = summarize(
        [
            run("plain", "a", output([1, 2], 1, 2)),
            run("fast", "a", output([1, 2], 1, 1.5)),
            run("fast", "a", output([1, 3], 1, 1.25), repeat=1),
            run("plain", "a", output([1, 2], 1, 2), repeat=1),
        ]
    )
    assert (plain.differing, fast.differing, fast.speed_up_by_repeat) == ([], ["a"], [2, 4])
