import json
import shutil

import pytest
from transformers import LlamaConfig

from forerun import InputError
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.overrides import overridden
from forerun.config import EngineConfig
from forerun.config.model_fields import Fields
from forerun.families.rotary import read_context, read_rotary

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 2.0}


def rotary(config):
    fields = Fields({"max_position_embeddings": 128} | config, "a config")
    return read_rotary(fields, 16, None), read_context(fields)


@pytest.mark.parametrize(
    "saved", [{"rope_theta": 5e5, "rope_scaling": LINEAR}, {"rope_parameters": LINEAR | {"rope_theta": 5e5}}]
)
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 5e5}),
        ({"rope_parameters": YARN | {"rope_theta": 1e6}}, YARN | {"rope_theta": 1e6}),
        ({"rope_theta": 1e6}, LINEAR | {"rope_theta": 1e6}),
    ],
)
def test_rotary_overrides_mean_the_same_for_old_and_new_configs(saved, overrides, meant):
    written = LlamaConfig(max_position_embeddings=128, rope_parameters=dict(meant)).to_dict()
    assert rotary(overridden(saved, overrides)) == rotary(written) != rotary(saved)


def test_a_text_config_is_changed_key_by_key_and_only_by_its_name():
    config = {"text_config": {"a": 1, "b": 2}}
    assert overridden(config, {"text_config": {"b": 3}}) == {"text_config": {"a": 1, "b": 3}}
    with pytest.raises(InputError, match="b in its text_config"):
        overridden(config, {"b": 3})


def test_the_settings_give_a_checkpoint_another_config_and_tokenizer(tiny_target, tmp_path, caplog):
    other = shutil.copytree(tiny_target, tmp_path / "other", ignore=shutil.ignore_patterns("config.json", "model*"))
    (other / "chat_template.jinja").write_text("{{ 'other' }}")
    overrides = {"eos_token_id": [7], "max_position_embedings": 9}
    checkpoint = Checkpoint.of(EngineConfig(model=tiny_target, tokenizer=other, hf_overrides=overrides))
    assert 7 in checkpoint.eos_tokens
    assert checkpoint.config == json.loads((tiny_target / "config.json").read_text()) | overrides
    assert checkpoint.load_tokenizer().hf.chat_template == "{{ 'other' }}"
    assert "max_position_embedings" in caplog.text
