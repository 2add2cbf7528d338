"""Lookup in a user's earlier answers. tests/server/test_scopes.py shows who counts as one user on a server."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest

from forerun import LLM, AsyncLLM, SamplingParams
from forerun.config import EngineConfig
from forerun.config.scope import NO_SCOPE, Scope
from forerun.drafters import earlier_answers
from forerun.drafters.earlier_answers import EarlierAnswers
from forerun.drafters.lookup import LookupDrafter, LookupSpec
from forerun.drafters.spec import Setup
from forerun.ops.noise import gumbel, noise_key
from tests.scripted import guessing_pays, sequence_of

PARAMS = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
CHAINS = {"model": "[ngram]", "shape": [1, 1, 1]}


def remembering(*answers, shortest=1):
    drafter = LookupDrafter(shortest, 4, 4, remembers=True, uses_noise=True)
    for answer in answers:
        release(drafter, sequence_of([900, *answer], written=len(answer), room=0))
    return drafter


def release(drafter, sequence):
    drafter.backlog(sequence, 0)
    drafter.release(sequence)


def guesses(drafter, text, path=(), **params):
    (candidates,) = drafter.grow({sequence_of([901, *text], **{"temperature": 0} | params): [path]}).rows()
    return {each.token: each.confidence for each in candidates}


def test_the_most_frequent_continuation_comes_first_and_the_others_follow():
    drafter = remembering(*[[1, 2, 30]] * 6, *[[1, 2, 40]] * 2, [1, 2, 50])
    assert list(guesses(drafter, [1, 2])) == list(guesses(drafter, [1], path=(2,))) == [30, 40, 50]


def test_confidence_rises_with_the_length_of_a_match_and_with_agreement():
    answer = list(range(1, 21))
    by_length = [guesses(remembering(answer), answer[-1 - length : -1])[20] for length in (1, 2, 4, 8, 16)]
    by_count = [guesses(remembering(*[answer] * count), [18, 19])[20] for count in (1, 2, 8, 30)]
    assert by_length == sorted(set(by_length)) and by_length[0] < 0.3 < 0.7 < by_length[-1]
    assert by_count == sorted(set(by_count)) and by_count[-1] > 0.7


def test_a_place_where_every_answer_differs_gets_no_confident_guess():
    opening = list(range(1, 11))
    found = guesses(remembering(*([*opening, name] for name in range(100, 130))), opening)
    assert found and sum(found.values()) < 0.2


def test_a_long_match_is_found_behind_any_number_of_short_ones():
    drafter = remembering([*range(1, 10), 30], *[[9, 40]] * 500)
    assert next(iter(guesses(drafter, range(1, 10)))) == 30


def test_a_prompt_can_match_but_is_never_guessed():
    drafter = remembering()
    release(drafter, sequence_of([1, 2, 3, 4, 5], written=2, room=0))
    assert [list(guesses(drafter, text)) for text in ([1], [1, 2], [2, 3], [4], [5])] == [[], [], [4], [5], []]


def test_a_match_below_the_minimum_is_no_match():
    drafter = remembering([1, 2, 3, 30], shortest=3)
    assert [list(guesses(drafter, text)) for text in ([2, 3], [1, 2, 3])] == [[], [30]]


def test_neither_a_preempted_answer_is_kept_nor_one_that_ended_before_a_reset():
    drafter, ended = remembering(), sequence_of([1, 2, 3], written=2, room=0)
    release(drafter, sequence_of([1, 2, 3], written=2, room=5))
    assert not guesses(drafter, [2])
    drafter.backlog(ended, 0)
    drafter.reset_prefix_cache()
    drafter.release(ended)
    assert not guesses(drafter, [2])


def test_a_full_index_keeps_its_latest_answers_and_guesses_only_what_they_hold(monkeypatch):
    monkeypatch.setattr(earlier_answers, "USER_TOKENS", 1000)
    dice = random.Random(0)
    answers = [dice.sample(range(1000, 50_000), dice.choice([4, 20, 60, 3000])) for _ in range(80)]
    drafter = remembering()
    for count, answer in enumerate(answers):
        release(drafter, sequence_of([900, *answer], written=len(answer), room=0))
        for latest in answers[max(count - 1, 0) : count + 1]:
            assert next(iter(guesses(drafter, latest[-4:-1]))) == latest[-1]
    assert not any(answer[-1] in guesses(drafter, answer[-4:-1]) for answer in answers[:30])


def test_a_key_with_many_users_stays_within_the_bound_and_evicts_only_its_own(monkeypatch):
    monkeypatch.setattr(earlier_answers, "TOTAL_BYTES", 200_000)
    earlier, ann, answer = EarlierAnswers(), Scope(key=b"ann"), list(range(100))
    earlier.add(ann, answer, 1)
    users = [Scope(key=b"bob").for_user({"user": number}) for number in range(200)]
    for user in users:
        earlier.add(user, answer, 1)
    kept = [index for scope in (ann, *users) if (index := earlier.of(scope))]
    assert earlier.of(ann) and earlier.of(users[-1]) and not earlier.of(users[0])
    assert 150_000 < sum(index.bytes() for index in kept) <= 200_000


def test_one_user_cannot_fill_the_memory_of_all():
    earlier, answer = EarlierAnswers(), list(range(30_000))
    for _ in range(20):
        earlier.add(NO_SCOPE, answer, 1)
    assert earlier.nbytes < earlier_answers.TOTAL_BYTES / 6


def test_sampled_text_is_guessed_with_the_noise_that_the_target_will_add():
    drafter, tokens = remembering(*[[1, 2, 30], [1, 2, 40]] * 5), np.array([30, 40])
    for seed in range(20):
        winner = tokens[gumbel(noise_key(seed, 0, position=3), tokens).argmax()]
        assert next(iter(guesses(drafter, [1, 2], temperature=0.8, seed=seed))) == winner


def test_a_lone_guess_is_doubted_where_its_noise_is_low():
    noises = {seed: gumbel(noise_key(seed, 0, position=5), np.array([30]))[0] for seed in range(10)}
    found = {seed: guesses(remembering(), [1, 30, 7, 1], temperature=0.8, seed=seed)[30] for seed in noises}
    assert sorted(found, key=found.get) == sorted(noises, key=noises.get)


def test_the_rejection_rule_gets_trees_that_do_not_depend_on_the_noise(tiny_target):
    def confidences(verification):
        config = EngineConfig(model=str(tiny_target), speculative_config=CHAINS | {"verification": verification})
        lookup = LookupSpec(Setup(config, None, None, None)).load(None)
        return {guesses(lookup, [1, 30, 1], temperature=1, seed=seed)[30] for seed in range(3)}

    assert (len(confidences("match")), len(confidences("rejection"))) == (3, 1)


def accepted(llm, params=PARAMS, **fields):
    (output,) = llm.generate({"prompt_token_ids": [5, 6], **fields}, params)
    return output.speculation.accepted


def test_one_request_speeds_up_the_next_until_the_prefix_cache_is_reset(tiny_target):
    with guessing_pays(), LLM(tiny_target, speculative_model="[ngram]") as llm:
        (plain,) = llm.generate([[5, 6]], replace(PARAMS, speculate=False))
        first, second = llm.generate([[5, 6]], PARAMS)[0], llm.generate([[5, 6]], PARAMS)[0]
        llm.reset_prefix_cache()
        (third,) = llm.generate([[5, 6]], PARAMS)
    assert first.outputs == second.outputs == third.outputs == plain.outputs
    assert 2 * second.speculation.passes < min(first.speculation.passes, third.speculation.passes)


@pytest.mark.parametrize(
    ("caching", "first", "shared"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"params": replace(PARAMS, speculate=False)}, False),
        (True, {"cache_salt": "a"}, False),
    ],
)
def test_what_keeps_an_answer_from_the_next_request(tiny_target, caching, first, shared):
    with LLM(tiny_target, speculative_config=CHAINS, enable_prefix_caching=caching) as llm:
        alone = accepted(llm)
        llm.reset_prefix_cache()
        accepted(llm, **first)
        assert accepted(llm) > alone if shared else accepted(llm) == alone


def test_the_requests_of_an_async_llm_share_their_answers(tiny_target):
    async def accepted():
        return [output async for output in llm.generate([5, 6], PARAMS)][-1].speculation.accepted

    llm = AsyncLLM(tiny_target, speculative_config=CHAINS)
    first, second = asyncio.run(accepted()), asyncio.run(accepted())
    llm.shutdown()
    assert second > first
