"""Published models against transformers."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.ops import create_ops
from tests.oracle import assert_close, load, load_oracle, oracle_logits, our_logits

SMALL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
LARGE = ["ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"]
SENTENCE = "A pass of the target reads every weight once, however many tokens it scores, so a few more are free."


def widened_logits(oracle, tokens):
    """In float32, to which only the layer that is running is widened."""

    def convert(dtype, layer, *_):
        layer.to(dtype)

    for layer in oracle.model.layers:
        layer.register_forward_pre_hook(partial(convert, torch.float32))
        layer.register_forward_hook(partial(convert, torch.bfloat16))
    for module in (oracle.model.embed_tokens, oracle.model.norm, oracle.lm_head):
        module.float()
    return oracle_logits(oracle, tokens)


def fetch(name):
    checkpoint = Checkpoint.open(name)
    checkpoint.fetch_weights()
    return checkpoint.folder, AutoTokenizer.from_pretrained(checkpoint.folder).encode(SENTENCE)


@pytest.mark.weights
@pytest.mark.parametrize("name", SMALL)
def test_a_small_model_matches_transformers(name):
    folder, tokens = fetch(name)
    oracle = load_oracle(folder)
    expected = oracle_logits(oracle, tokens)
    for backend in ("reference", "cpu"):
        assert_close(our_logits(load(name, create_ops(backend), "float32"), tokens), expected, tolerance=2e-3)

    # Some instruction sets round the activations to bfloat16, as transformers does with all of them.
    ours = our_logits(load(name, create_ops("cpu"), "bfloat16"), tokens)
    theirs = oracle_logits(oracle.bfloat16(), tokens).float()
    assert (ours - expected).norm() < (theirs - expected).norm()


@pytest.mark.weights
@pytest.mark.large
@pytest.mark.parametrize("name", LARGE)
def test_a_large_model_matches_transformers(name):
    """These are stored in bfloat16, and no copy of one is held in float32."""
    folder, tokens = fetch(name)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    theirs, expected = oracle_logits(oracle, tokens).float(), widened_logits(oracle, tokens)
    del oracle
    assert_close(our_logits(load(name, create_ops("reference"), "bfloat16"), tokens), expected, tolerance=2e-3)
    ours = our_logits(load(name, create_ops("cpu"), "bfloat16"), tokens)
    assert (ours - expected).norm() < (theirs - expected).norm()
