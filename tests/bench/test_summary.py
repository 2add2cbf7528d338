from pytest import approx

from forerun.bench import Reply, Run, summarize
from forerun.files import Row
from forerun.outputs import SpeculationStats


def reply(tokens, first, end, **stats):
    return Reply("", len(tokens), 1, 0.0, first, end, token_ids=list(tokens), speculation=SpeculationStats(**stats))


def run(mode, task, *replies, repeat=0):
    return Run(mode, repeat, ord(task), [Row(1, task, task, {})] * len(replies), list(replies))


def test_speed_is_later_tokens_over_later_time_summed_over_prompts():
    summaries = summarize(
        [
            run("plain", "a", reply(range(11), 1, 11, passes=11)),
            run("fast", "a", reply(range(11), 2, 4, passes=3, drafted=10, accepted=8)),
            run("fast", "b", reply(range(31), 4, 22, passes=19, drafted=30, accepted=12)),
            run("plain", "b", reply(range(31), 3, 33, passes=31)),
        ]
    )
    assert [(each.task, each.speed_up) for each in summaries if each.mode == "fast"] == [
        ("a", 5),
        ("b", approx(30 / 18)),
        (None, 2),
    ]
    overall = summaries[-1]
    assert (overall.tokens_per_second, overall.acceptance, overall.tokens_per_pass) == (2, 0.5, 2)
    assert (overall.first_token.median, overall.first_token_ratio, overall.differing) == (3, 1.5, [])


def test_a_batch_counts_its_time_once():
    [summary] = summarize([run("plain", "a", reply(range(11), 1, 5), reply(range(11), 2, 6))])
    assert (summary.tokens_per_second, summary.throughput) == (4, approx(22 / 6))


def test_answers_of_one_token_have_no_speed():
    [summary] = summarize([run("plain", "a", reply([5], 1, 1, passes=1))])
    assert (summary.tokens_per_second, summary.speed_up, summary.tokens_per_pass) == (None, None, None)


def test_a_text_that_differs_in_one_repeat_is_found():
    plain, fast = summarize(
        [
            run("plain", "a", reply([1, 2], 1, 2)),
            run("fast", "a", reply([1, 2], 1, 1.5)),
            run("fast", "a", reply([1, 3], 1, 1.25), repeat=1),
            run("plain", "a", reply([1, 2], 1, 2), repeat=1),
        ]
    )
    assert (plain.differing, fast.differing, fast.speed_up_by_repeat) == ([], ["a"], [2, 4])


def test_latencies_are_percentiles_over_requests():
    replies = [reply(range(11), wait, wait + wait / 10) for wait in range(1, 102)]
    [summary] = summarize([run("plain", "a", *replies)])
    assert (summary.first_token.median, summary.first_token.p99) == (51, 100)
    assert (summary.per_token.median, summary.per_token.p99) == (approx(0.51), approx(1))


def test_a_peer_is_compared_by_its_text():
    ours = Reply("Yes.", 2, 1, 0, 1, 2, token_ids=[1, 2])
    same, other = (Reply(text, 2, 1, 0, 1, 2) for text in (" Yes.", "No."))
    summaries = summarize([run("plain", "a", ours), run("same", "a", same), run("other", "a", other)])
    assert [(each.differing, each.acceptance) for each in summaries] == [([], None), ([], None), (["a"], None)]


def test_tokens_that_came_with_the_first_are_not_counted_as_decoded_after_it():
    reply = Reply("", tokens=10, prompt_tokens=1, asked=0, first=1, last=3, first_tokens=6)
    [summary] = summarize([Run("peer", 0, 0, [Row(1, 1, None, {})], [reply])])
    assert (summary.tokens_per_second, summary.per_token.median) == (2, 0.5)
