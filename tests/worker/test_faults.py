"""A sequence that cannot go on fails alone, with the cause."""

import math
import shutil

import pytest
from safetensors.torch import load_file, save_file

from forerun import LLM, SamplingParams

POISON = 250


@pytest.fixture(scope="module")
def poisoned(tiny_target, tmp_path_factory):
    """The tiny target, but any text that holds one token has NaN logits."""
    folder = shutil.copytree(tiny_target, tmp_path_factory.mktemp("poisoned"), dirs_exist_ok=True)
    tensors = load_file(tiny_target / "model.safetensors")
    tensors["model.embed_tokens.weight"][POISON] = math.nan
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_nan_logits_fail_that_request_and_write_nothing(poisoned):
    with LLM(poisoned) as llm:
        bad, good = llm.generate([[5, POISON, 6], [5, 6]], SamplingParams(temperature=0, max_tokens=3))
    assert "not finite" in bad.error
    assert (bad.outputs[0].token_ids, len(good.outputs[0].token_ids), good.error) == ([], 3, None)


def test_a_request_whose_every_token_is_masked_fails(tiny_target):
    impossible = SamplingParams(json_schema={"const": 1}, min_tokens=10)
    with LLM(tiny_target) as llm:
        bad, good = llm.generate([[5, 6]] * 2, [impossible, SamplingParams(seed=1)])
    assert "No token is allowed" in bad.error
    assert (bad.outputs[0].text, good.error) == ("1", None)


def test_a_draft_model_with_nan_logits_costs_one_warning(tiny_target, poisoned, caplog):
    params = SamplingParams(seed=1, max_tokens=12)
    with LLM(tiny_target, speculative_config={"model": str(poisoned), "shape": [1, 1], "quantization": "none"}) as llm:
        outputs = [llm.generate([[5, POISON, 6]], params)[0].outputs for _ in range(2)]
    assert outputs == [LLM(tiny_target, speculative_model=None).generate([[5, POISON, 6]], params)[0].outputs] * 2
    assert caplog.text.count("it gave NaN") == 1


def test_a_drafters_nan_for_one_request_leaves_the_drafter_to_the_rest_of_the_batch(tiny_target, poisoned):
    prompts, params = [[5, 6], [5, POISON, 6], [7, 8]], SamplingParams(temperature=0, max_tokens=13, ignore_eos=True)
    with LLM(tiny_target, speculative_config={"model": str(poisoned), "shape": [1, 1], "quantization": "none"}) as llm:
        outputs = llm.generate(prompts, params)
    # But for one token the drafter is the target, so each pass after the prompt's writes three tokens.
    assert [output.speculation.accepted for output in outputs] == [8, 0, 8]
