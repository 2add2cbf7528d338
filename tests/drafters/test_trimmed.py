"""A draft model's trimmed output layer."""

import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.config.scope import Scope
from forerun.drafters.trimmed import TrimmedOutput, worth_trimming
from forerun.runtime.batch import Segment
from tests.heads import load_runner
from tests.tiny import write_tiny_model

VOCABULARY, KEPT = 30_000, 12_288


@pytest.fixture(autouse=True)
def small_layers_are_trimmed(monkeypatch):
    monkeypatch.setattr("forerun.drafters.trimmed._LEAST_SAVED_BYTES", 0)


def test_an_output_layer_that_is_quick_to_read_stays_whole(wordy, monkeypatch):
    model = load_runner(wordy).model
    assert worth_trimming(model)
    monkeypatch.undo()
    assert not worth_trimming(model)


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("wordy"), vocab_size=VOCABULARY)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_gives_the_models_logits_for_common_tokens_and_for_each_texts_own(tmp_path, family):
    runner = load_runner(write_tiny_model(tmp_path, family, vocab_size=VOCABULARY))
    trimmed = TrimmedOutput(runner.model, learns=True)
    expected, hidden = runner.run([Segment(range(1), 0, [5, 6, 7])], range(3), [2], range(3))
    first, second = trimmed.begin([5, 20_000], Scope()), trimmed.begin([6], Scope())
    trimmed.logits(hidden[:, 0], [(first, 2), (second, 1)])
    trimmed.follow(first, [25_000])
    logits = trimmed.logits(hidden[:, 0], [(first, 2), (second, 1)])
    known = logits.isfinite()
    assert known[:, :KEPT].all()
    assert [(row[KEPT:].nonzero()[:, 0] + KEPT).tolist() for row in known] == [[20_000, 25_000]] * 2 + [[]]
    torch.testing.assert_close(logits[known], expected[known], atol=0.01, rtol=0)


@pytest.mark.parametrize("learns", [True, False])
def test_another_language_gets_the_whole_layer_until_its_tokens_have_been_learnt(wordy, learns):
    trimmed, language = TrimmedOutput(load_runner(wordy).model, learns), range(20_000, 20_100)

    def is_suited(tokens, salt=None):
        usage = trimmed.begin([5], Scope().within(salt))
        trimmed.follow(usage, tokens)
        return trimmed.suits(usage)

    assert is_suited([*range(100), 25_000]) and not is_suited(language[:8])
    assert [is_suited(language) for _ in range(12)][-1] == learns
    assert not is_suited(language, salt="another")
    trimmed.forget()
    assert not is_suited(language)


@pytest.mark.parametrize(
    ("writer", "reader", "is_shared"),
    [
        ({"user": "a"}, {"user": "a"}, True),
        ({"user": "a"}, {"user": "b"}, False),
        ({"user": "a"}, {}, False),
        ({}, {}, False),
    ],
)
def test_the_tokens_that_were_learnt_are_guessed_only_for_the_same_user(wordy, writer, reader, is_shared):
    trimmed = TrimmedOutput(load_runner(wordy).model, learns=True)
    trimmed.follow(trimmed.begin([5], Scope().for_user(writer)), [25_000] * 1024)
    logits = trimmed.logits(torch.ones(1, 64), [(trimmed.begin([5], Scope().for_user(reader)), 1)])
    assert logits[0, 25_000].isfinite() == is_shared


def test_a_trimmed_drafter_is_right_where_the_text_stays_within_its_tokens(wordy, tiny_target, monkeypatch):
    assert not worth_trimming(load_runner(tiny_target).model)
    calls, logits = [], TrimmedOutput.logits
    monkeypatch.setattr(TrimmedOutput, "logits", lambda *arguments: calls.append(1) or logits(*arguments))
    bias = dict.fromkeys([*range(10, 40), 29_000], 100.0)
    params = [SamplingParams(temperature=0, max_tokens=21, logit_bias=bias, speculate=on) for on in (True, True, False)]
    with LLM(wordy, speculative_config={"model": str(wordy), "shape": [2, 1, 1], "quantization": "none"}) as llm:
        guessed, other, plain = llm.generate([[29_000, 5], [7, 29_000, 8], [29_000, 5]], params)
    assert guessed.outputs == plain.outputs and len(calls) == 15
    assert guessed.speculation.passes == other.speculation.passes == 6


def test_in_one_batch_a_text_that_needs_the_whole_layer_changes_no_guess_of_another_scope(wordy):
    def sample(first):
        bias = dict.fromkeys(range(first, first + 200), 100.0)
        return SamplingParams(temperature=1, seed=1, max_tokens=40, logit_bias=bias)

    mostly_common = SamplingParams(
        temperature=1, seed=1, max_tokens=40, logit_bias=dict.fromkeys([*range(10, 20), *range(29_000, 29_004)], 100.0)
    )
    with LLM(wordy, speculative_config={"model": str(wordy), "shape": [1, 1], "quantization": "none"}) as llm:

        def guesses_beside(neighbour, salt):
            llm.reset_prefix_cache()
            prompts = [{"prompt_token_ids": [5], "cache_salt": salt}, {"prompt_token_ids": [6], "cache_salt": "mine"}]
            rare, own = llm.generate(prompts, [neighbour, mostly_common])
            return rare.speculation.accepted, own.speculation.accepted

        alone, apart, together = (
            guesses_beside(*each) for each in ((sample(10), "a"), (sample(20_000), "a"), (sample(20_000), "mine"))
        )
    assert alone[1] == apart[1] < together[1] and apart[0] > 10
