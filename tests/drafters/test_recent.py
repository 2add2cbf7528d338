"""The table of the target's recent likeliest tokens."""

import pytest

from forerun import LLM, SamplingParams
from forerun.drafters.recent import KEPT, FollowerTable
from tests.scripted import guessing_pays

PARAMS = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


def test_it_guesses_the_usual_follower_until_another_has_taken_its_place():
    table = FollowerTable(100)

    def guesses():
        return [[each.token for each in found] for found in (table.candidates(5, 2), table.candidates(6, 2))]

    for follower in [7] * 5 + [8]:
        table.note(5, [(follower, 4.0), (9, 0.0)])
    assert guesses() == [[7, 8], []]
    for other in range(20, 20 + 3 * KEPT):
        table.note(5, [(8, 4.0), (other, 2.0)])
    assert guesses()[0][0] == 8
    assert sum(each.confidence for each in table.candidates(5, 2)) < 1


def test_one_request_speeds_up_the_next_until_the_prefix_cache_is_reset(tiny_target):
    with LLM(tiny_target, speculative_model=None) as plain:
        (expected,) = plain.generate([[5, 6]], PARAMS)
    with guessing_pays(), LLM(tiny_target) as llm:
        scored = SamplingParams(max_tokens=1, prompt_logprobs=0)  # its rows lie among those of the trees
        first, second = llm.generate([[5, 6]], PARAMS)[0], llm.generate([[5, 6], [9] * 400], [PARAMS, scored])[0]
        llm.reset_prefix_cache()
        (third,) = llm.generate([[5, 6]], PARAMS)
    assert first.outputs == second.outputs == third.outputs == expected.outputs
    cold, warm, reset = (each.speculation.accepted_by_drafter["recent"] for each in (first, second, third))
    assert warm > max(cold, reset) + 5


@pytest.mark.parametrize("settings", [{"enable_prefix_caching": False}, {"speculative_model": "[ngram]"}])
def test_requests_share_no_table_without_the_prefix_cache_or_with_lookup_alone(tiny_target, settings):
    with LLM(tiny_target, **settings) as llm:
        assert "recent" not in llm.engine.info.drafters
