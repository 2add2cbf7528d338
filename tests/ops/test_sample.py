import math

import numpy as np
import pytest
import torch

from forerun.ops.noise import gumbel, noise_key
from forerun.ops.reference import ReferenceOps
from forerun.ops.types import RowSamplingParams

reference = ReferenceOps()
DRAWS = [
    RowSamplingParams(),
    RowSamplingParams(0, top_k=1, top_p=0.1, min_p=0.9),
    RowSamplingParams(1),
    RowSamplingParams(2, top_k=10**6),
    RowSamplingParams(1e-9),
    RowSamplingParams(1e-9, top_p=0.9, min_p=0.1),
    RowSamplingParams(0.7, top_k=1),
    RowSamplingParams(1.5, top_k=7),
    RowSamplingParams(0.7, top_p=0.9),
    RowSamplingParams(2, top_p=0.99),
    RowSamplingParams(1, top_p=1e-12),
    RowSamplingParams(1, min_p=0.05),
    RowSamplingParams(1, min_p=1),
    RowSamplingParams(1.3, top_k=40, top_p=0.8, min_p=0.001),
]


def tokens(choices):
    return [[token for token in row if token != -1] for row in choices.tokens.tolist()]


def kept_by_definition(logits, draw):
    """The filters as `RowSamplingParams` words them, token by token."""
    kept = {token: logit for token, logit in enumerate(logits) if logit > -math.inf}
    if draw.temperature == 0:
        return set(kept)
    weight = {token: math.exp((logit - max(logits)) / draw.temperature) for token, logit in kept.items()}

    def likelier(token):
        return [other for other in kept if logits[other] > logits[token]]

    kept = [token for token in kept if weight[token] >= draw.min_p]
    kept = [token for token in kept if draw.top_k <= 0 or len(likelier(token)) < draw.top_k]
    total = sum(weight[token] for token in kept)
    return {t for t in kept if draw.top_p == 1 or sum(weight[other] for other in likelier(t)) < draw.top_p * total}


def check_filters(ops):
    logits = (torch.randn(61) * 4).round() / 2  # with many ties
    logits[::9] = -math.inf
    chosen = ops.sample(logits.expand(len(DRAWS), -1).to(ops.device), DRAWS, count=100)
    assert [set(row) for row in tokens(chosen)] == [kept_by_definition(logits.tolist(), draw) for draw in DRAWS]


def check_distribution(ops):
    logits, samples = torch.tensor([1.0, -1.0, 0.5, 2.0, -math.inf, 0.0]), 4000
    draws = [RowSamplingParams(0.8, key=noise_key(1, 0, position)) for position in range(samples)]
    counts = np.bincount(np.ravel(tokens(ops.sample(logits.expand(samples, -1).to(ops.device), draws))), minlength=6)
    expected = samples * (logits / 0.8).softmax(0).numpy()
    possible = expected > 0
    assert not counts[~possible].any()
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() < 23.5  # chi-squared, 4 degrees, p = 1e-4


@pytest.mark.parametrize("check", [check_filters, check_distribution])
def test_the_reference_follows_the_definition(check):
    check(reference)


@pytest.mark.parametrize("check", [check_filters, check_distribution])
def test_a_back_end_follows_the_definition(ops, check):
    check(ops)


def test_noise_is_the_gumbel_quantile_of_the_hash():
    def mix(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    key = noise_key(3, 1, 4)
    bits = [mix((mix(token ^ key % 2**32) + (key >> 32)) % 2**32) for token in range(2000)]
    expected = [-math.log(-math.log1p(-(each // 2 + 0.5) / 2**31)) for each in bits]
    np.testing.assert_allclose(gumbel(key, np.arange(2000)), expected, atol=1e-4)


def test_noise_is_uncorrelated_across_tokens_positions_and_streams():
    ids = np.arange(50_000)
    base = gumbel(noise_key(0, 0, 0), ids)
    assert base.mean() == pytest.approx(np.euler_gamma, abs=0.025)
    assert base.var() == pytest.approx(math.pi**2 / 6, abs=0.07)
    keys = [noise_key(1, 0, 0), noise_key(0, 1, 0), noise_key(0, 0, 1), noise_key(0, 0, 0, "other")]
    for other in [np.roll(base, 1), *(gumbel(key, ids) for key in keys)]:
        assert abs(np.corrcoef(base, other)[0, 1]) < 0.02


@pytest.mark.parametrize("vocabulary", [1, 13, 1000, 49_155])
@pytest.mark.parametrize("count", [1, 16])
def test_choices_match_the_references(ops, vocabulary, count):
    logits = torch.randn(len(DRAWS), vocabulary) * 3
    draws = [draw._replace(key=noise_key(5, 0, row)) for row, draw in enumerate(DRAWS)]
    ours, theirs = ops.sample(logits.to(ops.device), draws, count), reference.sample(logits, draws, count)
    assert tokens(ours) == tokens(theirs)
    np.testing.assert_allclose(ours.scores[:, :vocabulary], theirs.scores[:, :vocabulary], rtol=0, atol=2e-5)


def test_ties_go_to_the_lower_id(ops):
    logits = torch.zeros(1, 50)
    logits[0, [41, 17]] = 1
    assert tokens(ops.sample(logits.to(ops.device), [RowSamplingParams()], 4)) == [[17, 41, 0, 1]]


@pytest.mark.parametrize("draw", [RowSamplingParams(), RowSamplingParams(1, top_p=0.5)])
def test_a_broken_or_fully_masked_row_gives_no_choice(ops, draw):
    logits = torch.randn(4, 37)
    logits[0, 36], logits[1, 5], logits[2] = math.nan, math.inf, -math.inf
    assert [len(row) for row in tokens(ops.sample(logits.to(ops.device), [draw] * 4))] == [0, 0, 0, 1]
