"""Speculation changes no token, however the guesses fall."""

import dataclasses
import logging
import random
from unittest import mock

import pytest

from forerun import LLM, SamplingParams
from forerun.runtime.runner import Runner
from forerun.speculation.candidates import Candidate, Candidates
from tests.engines import worker_of
from tests.scripted import Answers, RandomTrees, ScriptedDrafter, SteadyCost, fixed, guessing_pays, llm_with
from tests.tiny import VOCAB_SIZE, write_tiny_model, write_tiny_tokenizer
from tests.worker.mutants import keeping_one_wrong_guess

PROMPT = [5, 9, 200, 31, 77, 5, 9]
SCRIPTS = {
    "always right": lambda depth: 0,
    "always wrong": lambda depth: None,
    "right to depth 2": lambda depth: 0 if depth <= 2 else None,
    "right in a sibling": lambda depth: 1,
}
SCHEMA = {
    "type": "object",
    "properties": {"what is that": {"enum": ["one", "not this"]}, "and this": {"type": "boolean"}},
    "required": ["what is that", "and this"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def plain(tiny_target):
    with LLM(tiny_target, speculative_model=None, enable_prefix_caching=False) as llm:
        yield llm


def random_requests(seed, count=6):
    rng = random.Random(seed)
    opening = rng.choices(range(3, VOCAB_SIZE), k=40)
    prompts = [
        opening[: rng.choice([0, 17, 40])] + rng.choices(range(3, 30), k=rng.randint(1, 30)) for _ in range(count)
    ]
    return prompts, [random_params(rng) for _ in prompts]


def random_params(rng):
    optional = {
        "n": 3,
        "top_p": rng.choice([1e-6, 0.5, 0.9]),
        "top_k": rng.choice([1, 5, 10 * VOCAB_SIZE]),
        "min_p": 0.1,
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-1, 2),
        "repetition_penalty": rng.uniform(0.5, 2),
        "logit_bias": {rng.randrange(VOCAB_SIZE): rng.uniform(-5, 5) for _ in range(5)},
        "logprobs": 2,
        "prompt_logprobs": 1,
        "stop": [" t", "ab"],
        "stop_token_ids": rng.sample(range(VOCAB_SIZE), 10),
        "min_tokens": 6,
        "ignore_eos": True,
    }
    return SamplingParams(
        temperature=rng.choice([0, 1e-9, 0.7, 1, 2]),
        seed=rng.randrange(2**32),
        max_tokens=rng.randint(6, 40),
        **{name: value for name, value in optional.items() if rng.random() < 0.25},
    )


def random_engine(seed):
    rng = random.Random(seed)
    return {
        "num_gpu_blocks_override": rng.choice([8, 14, 200]),
        "max_num_batched_tokens": rng.choice([7, 256]),
        "enable_prefix_caching": rng.random() < 0.7,
    }


def one_by_one(llm, prompts, params):
    return [llm.generate([prompt], each)[0] for prompt, each in zip(prompts, params, strict=True)]


def assert_as_plain(llm, prompts, params, expected):
    """Returns the speculation counts, so that a test can show that there was some."""
    with llm:
        outputs = llm.generate(prompts, params)
        assert llm.engine.stats().pages_used == 0
    assert [(o.outputs, o.prompt_logprobs, o.error) for o in outputs] == [
        (o.outputs, o.prompt_logprobs, None) for o in expected
    ]
    return sum(output.speculation for output in outputs)


def check_random_trees(plain, model, seed):
    prompts, params = random_requests(seed)
    expected = one_by_one(plain, prompts, params)
    llm = llm_with(RandomTrees(Answers(expected, params), seed), model, **random_engine(seed))
    return assert_as_plain(llm, prompts, params, expected)


@pytest.mark.parametrize("seed", range(16))
def test_random_trees_in_a_batch_give_the_text_of_plain_decoding_alone(plain, tiny_target, seed):
    stats = check_random_trees(plain, tiny_target, seed)
    assert 0 < stats.accepted < stats.drafted


def test_a_verifier_that_keeps_one_wrong_guess_is_caught(plain, tiny_target):
    with keeping_one_wrong_guess(), pytest.raises(AssertionError):
        check_random_trees(plain, tiny_target, 0)


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("seed", range(100, 103))
def test_scripted_drafters_give_the_plain_text(plain, tiny_target, script, seed):
    prompts, params = random_requests(seed)
    expected = one_by_one(plain, prompts, params)
    policy = fixed(ScriptedDrafter(Answers(expected, params), SCRIPTS[script]), (2, 2, 2, 2))
    stats = assert_as_plain(llm_with(policy, tiny_target, **random_engine(seed)), prompts, params, expected)
    assert stats.drafted
    assert max(stats.accepted_by_depth, default=0) == {"always wrong": 0, "right to depth 2": 2}.get(script, 4)


@pytest.mark.parametrize("shape", [None, [1] * 5, [3, 2, 1]])
@pytest.mark.parametrize("seed", range(200, 204))
def test_a_draft_model_gives_the_plain_text(plain, tiny_target, tiny_drafter, shape, seed):
    prompts, params = random_requests(seed)
    with guessing_pays():
        llm = LLM(tiny_target, speculative_config={"model": str(tiny_drafter), "shape": shape}, **random_engine(seed))
    stats = assert_as_plain(llm, prompts, params, one_by_one(plain, prompts, params))
    assert stats.accepted_by_drafter["model"] > 10


def test_every_end_inside_an_accepted_path_is_as_plain(plain, tiny_target):
    base = SamplingParams(seed=1, max_tokens=14, ignore_eos=True, logprobs=1)
    (endless,) = plain.generate([PROMPT], base)
    tokens, text = endless.outputs[0].token_ids, endless.outputs[0].text
    changes = [{"max_tokens": count} for count in range(1, 9)]
    changes += [{"stop_token_ids": [token]} for token in tokens[:8]]
    changes += [{"stop_token_ids": tokens[1:6], "min_tokens": count} for count in range(1, 7)]
    changes += [{"stop": text[place : place + 3]} for place in range(8)]
    params = [dataclasses.replace(base, **change) for change in changes]
    # The drafter knows the endless text, so it guesses on past each end.
    policy = fixed(ScriptedDrafter(Answers([endless], [base]), SCRIPTS["always right"]), (1,) * 5)
    prompts = [PROMPT] * len(params)
    stats = assert_as_plain(llm_with(policy, tiny_target), prompts, params, one_by_one(plain, prompts, params))
    assert stats.accepted_by_depth[5]


def test_no_position_past_the_context_is_computed(tmp_path):
    model = write_tiny_model(tmp_path, "gpt2", n_positions=21)  # a later position has no embedding, and would raise
    params = [SamplingParams(seed=1, max_tokens=None, ignore_eos=True)]
    expected = LLM(model, speculative_model=None).generate([PROMPT], params)
    assert (len(expected[0].outputs[0].token_ids), expected[0].outputs[0].finish_reason) == (21 - len(PROMPT), "length")
    llm = LLM(model, speculative_config={"model": str(model), "shape": [1] * 8})
    assert assert_as_plain(llm, [PROMPT], params, expected).accepted


def test_the_draft_model_rests_past_speculative_max_model_len(plain, tiny_target):
    params = [SamplingParams(seed=1, max_tokens=40, ignore_eos=True)]
    settings = {"model": str(tiny_target), "shape": [1], "quantization": "none"}
    llm = LLM(tiny_target, speculative_config=settings, speculative_max_model_len=len(PROMPT) + 11)
    assert assert_as_plain(llm, [PROMPT], params, plain.generate([PROMPT], params)).drafted == 5


@pytest.mark.parametrize(
    ("target_size", "settings"),
    [
        (VOCAB_SIZE, {"vocab_size": VOCAB_SIZE + 64}),
        (VOCAB_SIZE + 64, {}),
        (VOCAB_SIZE, {"family": "gpt2", "n_positions": 24}),
    ],
    ids=["padded drafter", "padded target", "shorter context"],
)
def test_a_drafter_of_other_sizes_guesses_throughout(tmp_path, caplog, target_size, settings):
    target = write_tiny_model(tmp_path / "target", vocab_size=target_size)
    drafter = write_tiny_model(tmp_path / "drafter", **settings)
    params = [SamplingParams(seed=1, temperature=2, max_tokens=60, ignore_eos=True)]
    expected = LLM(target, speculative_model=None).generate([PROMPT], params)
    llm = LLM(target, speculative_config={"model": str(drafter), "shape": [2, 2]})
    stats = assert_as_plain(llm, [PROMPT], params, expected)
    assert stats.speculative_passes >= stats.passes - 2
    assert "failed" not in caplog.text


def test_a_drafter_with_another_tokenizer_gives_the_plain_text(plain, tiny_target, tmp_path, caplog):
    drafter = write_tiny_model(tmp_path, "gpt2")
    write_tiny_tokenizer(drafter, words="zebra quick brown jumps lazy under seven moons bright hollow")
    prompts, params = random_requests(300)
    llm = LLM(tiny_target, speculative_config={"model": str(drafter), "shape": [3, 2]})
    assert assert_as_plain(llm, prompts, params, one_by_one(plain, prompts, params)).drafted > 100
    assert "failed" not in caplog.text


class Raising(ScriptedDrafter):
    def grow(self, tips):
        raise RuntimeError("broken")


class NotANumber(ScriptedDrafter):
    def grow(self, tips):
        return Candidates.from_rows([Candidate(1, float("nan"))] for paths in tips.values() for _ in paths)


class Misshapen(ScriptedDrafter):
    def grow(self, tips):
        grown = Candidates.from_rows([Candidate(1, 0.5)] for paths in tips.values() for _ in paths)
        return grown._replace(kinds=grown.kinds[:, 0])


@pytest.mark.parametrize("broken", [Raising, NotANumber, Misshapen])
def test_a_broken_drafter_costs_one_warning(plain, tiny_target, caplog, broken):
    prompts, params = random_requests(400)
    llm = llm_with(fixed(broken(None, None), (1, 1)), tiny_target, max_num_seqs=2)
    assert assert_as_plain(llm, prompts, params, one_by_one(plain, prompts, params)).drafted == 0
    assert [record.levelno for record in caplog.records].count(logging.WARNING) == 1


def test_a_guess_outside_the_vocabulary_is_dropped(plain, tiny_target):
    class Outside(ScriptedDrafter):
        def _candidates(self, sequence, path):
            return [Candidate(VOCAB_SIZE, 0.05), *super()._candidates(sequence, path)]

    params = [SamplingParams(seed=1, max_tokens=13, ignore_eos=True)]
    expected = plain.generate([PROMPT], params)
    llm = llm_with(fixed(Outside(Answers(expected, params), SCRIPTS["always right"]), (1, 1)), tiny_target)
    stats = assert_as_plain(llm, [PROMPT], params, expected)
    assert stats.accepted == stats.drafted == 8


def test_tokens_that_a_grammar_forces_are_free_guesses(plain, tiny_target, tiny_drafter):
    params = [SamplingParams(seed=seed, max_tokens=80, json_schema=SCHEMA) for seed in range(3)]
    with guessing_pays():
        llm = LLM(tiny_target, speculative_model=str(tiny_drafter))
    stats = assert_as_plain(llm, [PROMPT] * 3, params, one_by_one(plain, [PROMPT] * 3, params))
    assert stats.accepted_by_drafter["grammar"] > stats.passes


def test_tokens_that_a_choice_a_regex_or_a_grammar_forces_are_guesses_too(plain, tiny_target):
    constraints = [
        {"choice": ["the cat and the dog", "not this one, but that"]},
        {"regex": "(the cat|one dog) and [0-9]{2} of those"},
        {"grammar": 'root ::= who " and then " who\nwho ::= "the cat" | "one dog"'},
    ]
    with guessing_pays():
        llm = LLM(tiny_target, speculative_model="[ngram]")
    params = [SamplingParams(seed=1, max_tokens=80, structured_outputs=each) for each in constraints]
    stats = assert_as_plain(llm, [PROMPT] * 3, params, one_by_one(plain, [PROMPT] * 3, params))
    assert stats.accepted_by_drafter["grammar"] > stats.passes


def test_a_request_can_turn_speculation_off(tiny_target, tiny_drafter):
    with LLM(tiny_target, speculative_config={"model": str(tiny_drafter), "shape": [1, 1]}) as llm:
        on, off = llm.generate([PROMPT] * 2, [SamplingParams(seed=1, speculate=flag) for flag in (True, False)])
    assert on.outputs == off.outputs
    assert on.speculation.drafted > off.speculation.drafted == 0


def test_measuring_the_machine_between_steps_harms_no_text(plain, tiny_target, tiny_drafter):
    params = [SamplingParams(seed=1, max_tokens=6, ignore_eos=True)]
    llm = LLM(tiny_target, speculative_model=str(tiny_drafter))
    controller = worker_of(llm).policy
    measure = controller._measure = mock.Mock(wraps=controller._measure)
    controller._bare, controller._decoding_seconds = True, 1e6  # as if no guess had paid for days
    assert_as_plain(llm, [PROMPT], params, plain.generate([PROMPT], params))
    assert measure.called


@pytest.mark.parametrize("temperature", [1e-30, 1e39])
def test_extreme_temperatures_are_as_plain(plain, tiny_target, tiny_drafter, temperature):
    params = [SamplingParams(seed=1, temperature=temperature, max_tokens=30, ignore_eos=True)]
    expected = plain.generate([PROMPT], params)
    assert len(set(expected[0].outputs[0].token_ids)) > 8
    llm = LLM(tiny_target, speculative_config={"model": str(tiny_drafter), "shape": [2, 1]})
    assert assert_as_plain(llm, [PROMPT], params, expected).accepted


def test_a_ceiling_past_the_largest_tree_lets_lookup_fill_one(tiny_target):
    params = SamplingParams(temperature=0, max_tokens=300, logit_bias={7: 100})
    with mock.patch.object(Runner, "measure", lambda _: SteadyCost({1: 1.0, 128: 1.0})):
        llm = LLM(tiny_target, speculative_model="[ngram]", num_speculative_tokens=200)
    (output,) = llm.generate([[7] * 100], params)
    assert output.outputs[0].token_ids == [7] * 300 and max(output.speculation.drafted_by_depth) == 62
