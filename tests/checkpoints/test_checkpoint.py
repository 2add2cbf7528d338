import json
import pickle

import pytest

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.errors import ModelError
from tests.tiny import write_tiny_model


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [(2, None, {2}), ([2, 5], None, {2, 5}), (2, [7, 9], {2, 7, 9}), (None, 0, {0}), (-1, None, set())],
)
def test_end_tokens_come_from_both_configs_as_an_int_or_a_list(tmp_path, config, generation, expected):
    write_tiny_model(tmp_path, eos_token_id=config)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    assert Checkpoint.open(tmp_path).eos_tokens == expected


def test_end_token_that_is_no_id_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"eos_token_id.*</s>"):
        Checkpoint.open(write_tiny_model(tmp_path, eos_token_id="</s>"))


def test_generation_config_is_optional(tmp_path):
    (write_tiny_model(tmp_path) / "generation_config.json").unlink()
    assert Checkpoint.open(tmp_path).generation_config == {}


def test_checkpoint_survives_pickling(tiny_target):
    checkpoint = Checkpoint.open(tiny_target)
    assert pickle.loads(pickle.dumps(checkpoint)) == checkpoint


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("content", [b"", b'{"a": ', b"[]", b"\xff\xfe\xfd"])
def test_broken_config_is_named(tmp_path, file, content):
    (write_tiny_model(tmp_path) / file).write_bytes(content)
    with pytest.raises(ModelError, match=f"{file}.*JSON"):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization": {"bits": 4}}, "MLX"),
    ],
)
def test_quantized_checkpoint_is_refused_by_name_with_a_way_out(tmp_path, fields, name):
    with pytest.raises(ModelError, match=f"{name}.*16-bit.*int8"):
        Checkpoint.open(write_tiny_model(tmp_path, **fields))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no config.json"),
        (["config.json", "training_args.bin"], "no model.safetensors"),
        (["mmproj-F16.gguf"], "no config.json.*GGUF"),
        (["config.json", "pytorch_model.bin"], "pickle.*save_pretrained"),
        (["params.json", "consolidated.00.pth"], "pickle"),
    ],
)
def test_folder_in_another_format_is_refused_by_name(tmp_path, files, message):
    for file in files:
        (tmp_path / file).write_text("{}")
    with pytest.raises(ModelError, match=message):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize("weight_map", [{}, {"a": 3}, {"a": "../other.safetensors"}, {"a": "/other.safetensors"}])
def test_index_must_name_files_inside_the_folder(tmp_path, weight_map):
    (write_tiny_model(tmp_path) / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ModelError, match="files in its folder"):
        Checkpoint.open(tmp_path)
