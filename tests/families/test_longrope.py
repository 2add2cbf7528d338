"""LongRoPE. transformers takes the long factors for all of a text that has more than `BORDER` tokens."""

from dataclasses import replace

import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.ops import create_ops
from forerun.runtime.batch import Guess, Segment
from tests.families.cases import build, config_of
from tests.oracle import TEXT, assert_close, load, new_runner, run_pass

BORDER = 36
LONGROPE = {"type": "longrope", "short_factor": [1, 1.1, 1.2], "long_factor": [2, 5, 9]}
SEEDED = SamplingParams(temperature=0.9, seed=1, max_tokens=24, ignore_eos=True, logprobs=0)
PROMPTS = [TEXT[:20], TEXT[:BORDER], TEXT[: BORDER + 1], TEXT[40:67], TEXT[:5]]


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    config = config_of("phi3", rope_scaling=LONGROPE, original_max_position_embeddings=BORDER)
    return build(tmp_path_factory.mktemp("phi"), config)


@pytest.fixture(scope="module")
def alone(phi):
    """Each prompt's answer by plain decoding, with nothing in the cache."""
    with LLM(phi.folder, speculative_model=None, enable_prefix_caching=False) as llm:
        return [llm.generate([prompt], SEEDED)[0] for prompt in PROMPTS]


def answers(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def assert_each_token_is_scored_for_the_text_before_it(phi, output):
    (answer,), text = output.outputs, list(output.prompt_token_ids)
    for token, scores in zip(answer.token_ids, answer.logprobs, strict=True):
        assert_close(torch.tensor(scores[token].logprob), phi.logits(tuple(text))[-1].log_softmax(0)[token])
        text.append(token)


@pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.triton)])
def test_one_pass_holds_a_short_text_and_a_long_one(phi, backend, request):
    ops = request.getfixturevalue("triton_ops") if backend == "cuda" else create_ops(backend, threads=1)
    short, long = TEXT[:BORDER], TEXT[: BORDER + 2]
    segments = Segment([0, 1, 2], 0, short), Segment([3, 4, 5], 0, long[:-1], [Guess(long[-1], 1)], is_long=True)
    expected = torch.cat([phi.logits(tuple(short)), phi.logits(tuple(long))])
    assert_close(run_pass(new_runner(load(phi.folder, ops)), *segments), expected)


def test_logits_are_transformers_at_every_length(phi, alone):
    for output in alone:
        assert_each_token_is_scored_for_the_text_before_it(phi, output)


@pytest.mark.parametrize("length", [BORDER, BORDER + 1])
def test_a_prompt_is_scored_as_a_whole(phi, length):
    with LLM(phi.folder, speculative_model=None, max_num_batched_tokens=16) as llm:
        (output,) = llm.generate([TEXT[:length]], SamplingParams(max_tokens=3, prompt_logprobs=0))
    ours = [scores[token].logprob for scores, token in zip(output.prompt_logprobs[1:], TEXT[1:length], strict=True)]
    expected = phi.logits(tuple(TEXT[:length])).log_softmax(1)[range(length - 1), TEXT[1:length]]
    assert_close(torch.tensor(ours), expected)


@pytest.mark.parametrize("pages", [8, 64])
@pytest.mark.parametrize("shape", [[1] * 7, [2, 2, 1]])
def test_speculation_a_batch_preemption_and_a_cached_prefix_change_no_text(phi, alone, shape, pages):
    drafting = {"model": str(phi.folder), "shape": shape, "quantization": "none"}
    with LLM(phi.folder, speculative_config=drafting, num_gpu_blocks_override=pages) as llm:
        first, second = llm.generate(PROMPTS, SEEDED), llm.generate(PROMPTS[::-1], SEEDED)[::-1]
        assert (llm.engine.stats().preemptions > 0) == (pages == 8)
    assert answers(first) == answers(second) == answers(alone)
    for output in (*first, *second):
        assert_each_token_is_scored_for_the_text_before_it(phi, output)


def test_short_and_long_texts_share_pages_only_with_their_own_kind(phi):
    with LLM(phi.folder, speculative_model=None) as llm:
        lengths = BORDER, BORDER + 1, BORDER - 1, BORDER + 2
        outputs = [llm.generate([TEXT[:length]], replace(SEEDED, max_tokens=1))[0] for length in lengths]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 32, 32]


def test_a_draft_model_takes_the_factors_of_its_texts_length(phi):
    drafting = {"model": str(phi.folder), "shape": [1] * 3, "quantization": "none"}
    with LLM(phi.folder, speculative_config=drafting) as llm:
        stats = llm.generate([TEXT[:20]], replace(SEEDED, max_tokens=50))[0].speculation
    assert stats.accepted == stats.drafted > 30


@pytest.mark.ranks
def test_two_ranks_cross_the_border_alike(phi):
    with LLM(phi.folder, speculative_model=None, tensor_parallel_size=2) as llm:
        for output in llm.generate(PROMPTS[:3], SEEDED):
            assert_each_token_is_scored_for_the_text_before_it(phi, output)
