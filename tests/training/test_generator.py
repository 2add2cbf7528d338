"""The examples that the target generates, against transformers, for each kind of layer."""

import itertools

import pytest
import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.ops.torch_threads import restoring_torch_threads
from forerun.text.tokenizer import Tokenizer
from forerun.training.generator import load_generator
from forerun.training.prompts import Piece
from tests.families.conftest import cases as cases
from tests.tiny import EOS

LENGTH = 64
OPENING = list(range(100, 135))
PROMPTS = [
    [Piece([*OPENING, 7], 20)],
    [Piece([*OPENING, 8], 6), Piece([9, 10, 11], 12)],
    [Piece(range(200, 200 + LENGTH))],
    [Piece([5], 200)],
    [Piece(range(20, 80), 30), Piece([9], 5)],
]


@pytest.fixture
def generator_of():
    def load(folder, prompts, **settings):
        config, checkpoint = EngineConfig(model=str(folder), **settings), Checkpoint.open(folder)
        numbered = enumerate(itertools.chain(prompts, itertools.repeat([Piece([3])])))
        return load_generator(config, checkpoint, Tokenizer(folder), "none", numbered, (1, 2), LENGTH)

    with restoring_torch_threads():
        yield load


def taught(generator, count):
    """The examples of the first prompts."""
    examples = []
    while sum(example.number < count for example in examples) < count:
        examples += generator.step()
    under_way = [text.example() for text in generator._texts.values() if text.scored]
    assert generator.tokens == sum(len(example.hidden) for example in examples + under_way)
    return sorted(examples, key=lambda example: example.number)[:count]


@pytest.mark.parametrize("family", ["gpt2", "gemma4-experts", "granitemoe", "qwen3_5"])
def test_examples_hold_transformers_states_and_likeliest_tokens_even_after_preemption(cases, generator_of, family):
    case, prompts = cases(family), [[Piece([6], 60)], [Piece([7], 60)], *PROMPTS]
    roomy, tight = generator_of(case.folder, prompts), generator_of(case.folder, prompts, num_gpu_blocks_override=5)
    examples, preempted = taught(roomy, len(prompts)), taught(tight, len(prompts))
    assert tight._core.stats().preemptions > 0
    assert [example.tokens for example in examples] == [example.tokens for example in preempted]
    for example in examples + preempted:
        rows = slice(-len(example.hidden), None)
        with torch.no_grad():
            expected = case.oracle(torch.tensor([example.tokens]), output_hidden_states=True, use_cache=False)
        logprobs = expected.logits[0, rows].log_softmax(1)
        torch.testing.assert_close(example.logprobs.float(), logprobs.topk(32).values, atol=0.02, rtol=0)
        chosen = logprobs.gather(1, example.alternatives.long())
        torch.testing.assert_close(example.logprobs.float(), chosen, atol=0.02, rtol=0)
        assert torch.cosine_similarity(example.hidden[:, 0].float(), expected.hidden_states[1][0, rows]).min() > 0.999


def test_a_prompt_is_followed_part_by_part_and_a_shared_opening_is_scored_once(tiny_target, generator_of):
    answered, two_parts, read, endless, cut = taught(generator_of(tiny_target, PROMPTS), len(PROMPTS))
    assert (answered.tokens[:36], answered.answer) == ([*OPENING, 7], 36)
    assert len(answered.hidden) == len(answered.tokens) == 36 + 19  # the last token is written, but not read
    assert (two_parts.tokens[42:45], two_parts.answer) == ([9, 10, 11], 45)
    assert len(two_parts.hidden) == len(two_parts.tokens) - 32
    assert (read.tokens, read.answer, len(read.hidden)) == (list(PROMPTS[2][0].given), 0, LENGTH)
    assert len(endless.tokens) == len(cut.tokens) == cut.answer == LENGTH - 1


def test_a_part_ends_where_the_target_would_end_the_text(tiny_target, generator_of):
    examples = taught(generator_of(tiny_target, [[Piece([5], 40, temperature=50.0), Piece([3, 4])]] * 40), 40)
    assert all(example.tokens[-2:] == [3, 4] and EOS not in example.tokens for example in examples)
    assert min(len(example.tokens) for example in examples) < max(len(example.tokens) for example in examples) == 43


def test_prompts_fill_a_step_in_which_others_decode(tiny_target, generator_of):
    generator = generator_of(
        tiny_target, [[Piece([5], 50)], *([Piece(range(first, first + 60))] for first in range(40))]
    )
    generator.step()
    before = generator.tokens
    generator.step()
    assert generator.tokens - before == before == 256
