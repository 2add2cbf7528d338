import struct

import numpy as np
import pytest

from forerun import LLM
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.gguf.header import read_header
from forerun.errors import InputError, ModelError
from forerun.ops.cpu import CpuOps
from forerun.runtime.spec import read_spec
from tests.checkpoints.gguf.writing import Type, write_gguf
from tests.oracle import load

TENSOR = b"blk.1.ffn_up.weight"


@pytest.fixture
def path(tiny_target, tmp_path):
    return write_gguf(tmp_path / "tiny.gguf", tiny_target, Type.Q8_0)


def overwrite(path, after, skip, layout, value):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)


def test_file_cut_at_any_length_is_refused_by_name(path):
    data = path.read_bytes()
    for length in (*range(0, 64), *range(64, 9000, 97), len(data) // 2):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match=r"tiny\.gguf is truncated"):
            Checkpoint.open(path)


def test_file_that_lacks_its_last_byte_names_the_tensor(path):
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"tiny\.gguf is truncated.*the tensor output_norm\.weight"):
        Checkpoint.open(path)


@pytest.mark.parametrize(
    ("after", "skip", "layout", "value", "message"),
    [
        (TENSOR, 0, "<I", 2**31, "ffn_up.weight has 2,147,483,648 axes"),
        (TENSOR, 4, "<Q", 2**60, r"ffn_up.weight \[128, 1152921504606846976\] ends at byte"),
        (TENSOR, 4, "<Q", 40, "ffn_up.weight .* whole blocks of Q8_0"),
        (TENSOR, 12, "<Q", 0, "ffn_up.weight .* whole blocks"),
        (TENSOR, 12, "<Q", 129, "is out of place"),
        (TENSOR, 20, "<I", 99, "ffn_up.weight .* unknown type 99"),
        (TENSOR, 20, "<I", Type.I8, "ffn_up.weight .* the type I8"),
        (TENSOR, 24, "<Q", 2**63, "ffn_up.weight .* ends at byte"),
        (b"GGUF", 0, "<I", 1, "version 1 of GGUF"),
        (b"GGUF", 0, ">I", 3, "big-endian"),
        (b"GGUF", 4, "<Q", 2**62, "number of tensors"),
        (b"general.architecture", 0, "<I", 77, "general.architecture has the unknown type 77"),
        (b"general.architecture", 4, "<Q", 2**62, "general.architecture goes past the end"),
        (b"tokenizer.ggml.tokens", 8, "<Q", 2**40, "tokenizer.ggml.tokens is said to be"),
        (b"tokenizer.ggml.token_type", 8, "<Q", 2**20, "token_type goes past the end"),
    ],
)
def test_damaged_header_is_refused_on_opening(path, after, skip, layout, value, message):
    overwrite(path, after, skip, layout, value)
    with pytest.raises(ModelError, match=message) as refusal:
        Checkpoint.open(path)
    assert str(path) in str(refusal.value)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"llama.block_count": 2**30}, "block_count .* at most"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2."),
        ({"llama.feed_forward_length": 2**23}, r"blk.0.ffn_gate.weight in .*tiny.gguf has the shape \[128, 64\]"),
        ({"llama.attention.head_count": None}, "attention.head_count .* missing"),
        ({"llama.attention.head_count_kv": [2]}, "one for each of 2 layers"),
        ({"llama.attention.causal": False}, "attention.causal"),
        ({"llama.rope.scaling.type": "new"}, "rope.scaling.type"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor"),
        ({"general.type": "adapter"}, "adapter"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type"),
    ],
)
def test_metadata_that_does_not_fit_is_refused_while_memory_is_counted(tiny_target, tmp_path, metadata, message):
    with pytest.raises(ModelError, match=message):
        read_spec(Checkpoint.open(write_gguf(tmp_path / "tiny.gguf", tiny_target, metadata=metadata))).weight_bytes(
            "int8"
        )


def test_scale_that_is_not_a_number_is_refused_with_its_matrix(path):
    (tensor,) = (each for each in read_header(path).tensors if each.name == TENSOR.decode())
    with open(path, "r+b") as file:
        file.seek(tensor.start)
        file.write(np.float16("nan").tobytes())
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj.* not a number"):
        load(path, CpuOps())


def test_tensor_that_the_family_does_not_read_is_refused(tiny_target, tmp_path):
    extra = {"blk.0.ffn_up.scale": np.ones(1, np.float32)}
    with pytest.raises(ModelError, match=r"holds the tensor blk\.0\.ffn_up\.scale"):
        load(write_gguf(tmp_path / "tiny.gguf", tiny_target, edit=lambda tensors: tensors | extra))


def test_missing_or_renamed_part_is_refused_by_name(tiny_target, tmp_path):
    first = write_gguf(tmp_path / "tiny.gguf", tiny_target, parts=3)
    (tmp_path / "tiny-00002-of-00003.gguf").unlink()
    for name in (first, tmp_path):
        with pytest.raises(ModelError, match=r"tiny-00002-of-00003\.gguf is missing"):
            Checkpoint.open(name)
    with pytest.raises(ModelError, match=r"alone\.gguf is part 1 of 3"):
        Checkpoint.open(first.rename(tmp_path / "alone.gguf"))


@pytest.mark.parametrize(
    ("content", "message"), [(b"version https://git-lfs.github.com/spec/v1", "git lfs pull"), (b"<html>", "not a GGUF")]
)
def test_file_of_another_kind_is_named_as_such(tmp_path, content, message):
    (tmp_path / "tiny.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        Checkpoint.open(tmp_path / "tiny.gguf")


def test_settings_that_a_file_cannot_obey_are_refused(path):
    with pytest.raises(ModelError, match="no revisions"):
        Checkpoint.open(path, "main")
    with pytest.raises(ModelError, match="Random weights"):
        Checkpoint.open_dummy(str(path))
    with pytest.raises(InputError, match="load_format is 'safetensors'"):
        LLM(str(path), load_format="safetensors")
