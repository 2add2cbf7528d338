"""Rotary settings in a GGUF file's header, as other converters and other models have them."""

import math

import pytest

from forerun.checkpoints.gguf.config import read_config
from forerun.checkpoints.gguf.header import ARCHITECTURE, read_header
from forerun.config.model_fields import Fields
from forerun.errors import ModelError
from forerun.families import read_family
from forerun.families.gguf import Blob
from forerun.ops.operations import RoPE
from forerun.runtime.spec import ModelSpec
from tests.checkpoints.gguf.convert import FOLDER
from tests.families.cases import config_of


def rotaries(config):
    spec = ModelSpec(read_family("the model", Fields(config, "its config")))
    return {each.rotary for each in spec.body.operations if isinstance(each, RoPE)}


def converted(name, keys):
    """The config of a converted file with these keys changed. None leaves one out."""
    metadata, tensors = read_header(FOLDER / f"{name}.gguf")
    architecture = metadata[ARCHITECTURE]
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata = Fields({key: value for key, value in metadata.items() if value is not None}, "the header")
    return read_config(name, architecture, metadata, {tensor.name: tensor for tensor in tensors}, Blob())


@pytest.mark.parametrize("name", ["llama", "phi3", "gpt2"])
def test_the_first_files_of_some_architectures_need_no_base(name):
    short = {"context_length": 4096}
    assert converted(name, short | {"rope.freq_base": None}) == converted(name, short | {"rope.freq_base": 10_000.0})


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("gemma3", {"rope.freq_base": None}, "lacks gemma3.rope.freq_base"),
        ("qwen3", {"rope.freq_base": None}, "lacks qwen3.rope.freq_base"),
        ("phi3", {"rope.freq_base": None, "context_length": 131_072}, "lacks phi3.rope.freq_base"),
        ("llama", {"rope.freq_base": None, "rope.full.freq_base": 5e5}, "rope.full.freq_base"),
        ("qwen2", {"rope.scaling.alpha": 1000.0}, "rope.scaling.alpha"),
        ("qwen3", {"rope.scaling.attn_factor": 2.0}, "rope.scaling.attn_factor"),
    ],
)
def test_a_rotary_setting_that_is_missing_or_unknown_is_refused(name, keys, named):
    with pytest.raises(ModelError, match=named):
        converted(name, keys)


@pytest.mark.parametrize(
    ("field", "key", "value", "gain"),
    [
        ("attn_factor", "yarn_attn_factor", 0.87825, 1.0),  # DeepSeek-R1-0528-Qwen3-8B
        ("attn_factor", "yarn_attn_factor", 1.0, 1 + 0.1 * math.log(4)),
        ("attn_factor", "attn_factor", 2.0, 2 + 0.2 * math.log(4)),
        ("attention_factor", "yarn_attn_factor", 1.2, 1.2),
    ],
)
def test_yarns_gain_is_the_same_from_a_config_and_from_its_file(field, key, value, gain):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, field: value}
    for config in config_of("qwen3", rope_scaling=yarn), converted("qwen2", {f"rope.scaling.{key}": value}):
        assert [each.gain for each in rotaries(config)] == pytest.approx([gain], rel=1e-4)
