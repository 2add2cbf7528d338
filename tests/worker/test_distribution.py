"""Speculative samples follow the target's distribution, as transformers computes it."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from forerun import LLM, SamplingParams
from tests.scripted import guessing_pays
from tests.tiny import write_perturbed_copy
from tests.worker.mutants import keeping_one_wrong_guess, resampling_from_the_target

PROMPT = [5, 9, 200, 31, 77, 5, 9]
TEMPERATURE, TOP_K, LENGTH, SAMPLES = 1.5, 3, 3, 1536


@pytest.fixture(scope="module")
def chances(tiny_target):
    """Of every answer of LENGTH tokens."""
    model = AutoModelForCausalLM.from_pretrained(tiny_target)
    answers = {(): 1.0}
    for _ in range(LENGTH):
        with torch.no_grad():
            top = model(torch.tensor([PROMPT + list(answer) for answer in answers])).logits[:, -1].topk(TOP_K)
        odds = (top.values.double() / TEMPERATURE).softmax(1).tolist()
        answers = {
            (*answer, token): chance * odds[row][rank]
            for row, (answer, chance) in enumerate(answers.items())
            for rank, token in enumerate(top.indices[row].tolist())
        }
    return answers


@pytest.fixture(scope="module")
def poor_drafter(tiny_target, tmp_path_factory):
    """Far enough from the target that a bias towards it shows."""
    return write_perturbed_copy(tiny_target, tmp_path_factory.mktemp("poor"), noise=0.2)


def p_value(chances, target, drafter, **settings):
    # One token more than is counted, since the last is never guessed.
    params = [
        SamplingParams(temperature=TEMPERATURE, top_k=TOP_K, max_tokens=LENGTH + 1, ignore_eos=True, seed=seed, n=8)
        for seed in range(SAMPLES // 8)
    ]
    with guessing_pays(), LLM(target, speculative_config={"model": str(drafter), **settings}, max_num_seqs=8) as llm:
        outputs = [llm.generate([PROMPT], each)[0] for each in params]
    stats = sum(output.speculation for output in outputs)
    assert stats.accepted_by_depth[2] > SAMPLES / 20
    counts = Counter(tuple(sample.token_ids[:LENGTH]) for output in outputs for sample in output.outputs)
    if not counts.keys() <= chances.keys():
        return 0.0
    return chisquare([counts[answer] for answer in chances], [SAMPLES * chance for chance in chances.values()]).pvalue


@pytest.mark.parametrize(
    "settings",
    [
        {"shape": [2, 1]},
        {"verification": "rejection", "shape": [1, 1]},
        {"verification": "rejection", "shape": [2, 2]},
        {"verification": "rejection"},
    ],
    ids=["match", "rejection in a chain", "rejection in a tree", "rejection under the controller"],
)
def test_samples_follow_the_target(chances, tiny_target, poor_drafter, settings):
    assert p_value(chances, tiny_target, poor_drafter, **settings) > 1e-3


def test_a_verifier_that_keeps_one_wrong_guess_is_caught(chances, tiny_target, poor_drafter):
    with keeping_one_wrong_guess():
        assert p_value(chances, tiny_target, poor_drafter, shape=[2, 1]) < 1e-6


def test_a_biased_rejection_rule_is_caught(chances, tiny_target, poor_drafter):
    with resampling_from_the_target():
        assert p_value(chances, tiny_target, poor_drafter, shape=[1, 1], verification="rejection") < 1e-6
