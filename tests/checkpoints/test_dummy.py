import shutil

import pytest

from forerun import LLM, SamplingParams
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.errors import InputError, ModelError
from forerun.runtime.spec import read_spec
from tests.tiny import FAMILIES, write_tiny_model


@pytest.mark.parametrize(("name", "parameters"), [("llama-3-8b", 8.03e9), ("llama-3-70b", 70.55e9)])
def test_a_built_in_shape_has_the_size_of_its_model(name, parameters):
    assert read_spec(Checkpoint.open_dummy(name)).weight_bytes("bfloat16") / 2 == pytest.approx(parameters, rel=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_alone_decodes_plainly_with_bytes_for_tokens(tmp_path, family):
    shutil.copy(write_tiny_model(tmp_path / "whole", family) / "config.json", tmp_path)
    with LLM(tmp_path, load_format="dummy") as llm:
        [output] = llm.generate("aaaaaaé", SamplingParams(max_tokens=12, ignore_eos=True, temperature=0, logprobs=0))
        assert llm.engine.info.drafters == ()
    assert (len(output.prompt_token_ids), len(output.outputs[0].token_ids)) == (8, 12)
    assert -12 * 6 < output.outputs[0].cumulative_logprob < 0
    assert output.speculation.drafted == 0


@pytest.mark.parametrize("setting", [{"speculative_model": "[ngram]"}, {"speculative_config": {"shape": [1]}}])
def test_random_weights_never_speculate(setting):
    with pytest.raises(InputError, match="acceptance rate on random weights means nothing"):
        LLM("llama-3-8b", load_format="dummy", **setting)


def test_a_folder_without_a_config_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"has no config\.json"):
        LLM(tmp_path, load_format="dummy")
