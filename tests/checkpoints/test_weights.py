import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.errors import ModelError
from forerun.ops.reference import ReferenceOps
from forerun.runtime.spec import read_spec
from tests.oracle import assert_close, load, load_oracle, new_runner, oracle_logits, our_logits
from tests.tiny import FAMILIES, write_tiny_model

DOWN = "model.layers.1.mlp.down_proj.weight"
EMBEDDINGS = "model.embed_tokens.weight"


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


@pytest.fixture
def sharded(tiny_target, tmp_path):
    load_oracle(tiny_target).save_pretrained(tmp_path, max_shard_size="100KB")
    return tmp_path


def test_shards_that_transformers_wrote_load_as_the_single_file_does(tiny_target, sharded):
    assert len(Checkpoint.open(sharded).weight_files) > 2
    assert torch.equal(our_logits(load(sharded)), our_logits(load(tiny_target)))


def test_missing_shard_is_named(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ModelError, match=f"{shard.name} is missing"):
        load(sharded)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_truncated_shard_is_named_before_anything_is_packed(sharded, keep):
    shard = sorted(sharded.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:keep])
    ops = ReferenceOps()
    ops.pack = lambda *args: pytest.fail("packed a matrix")
    with pytest.raises(ModelError, match=f"{shard.name} is truncated"):
        load(sharded, ops)


def test_git_lfs_pointer_is_recognised(tmp_path):
    (write_tiny_model(tmp_path) / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match="git lfs pull"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(DOWN), f"lacks the tensor {DOWN}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda tensors: tensors.update({DOWN: torch.zeros(128, 64)}), rf"{DOWN}.*\[128, 64\].*\[64, 128\]"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].to(torch.float8_e4m3fn)}), f"{DOWN}.*FP8"),
    ],
)
def test_unusable_tensor_is_named(tmp_path, edit, message):
    edit_tensors(write_tiny_model(tmp_path), edit)
    with pytest.raises(ModelError, match=message):
        load(tmp_path)


def test_tensor_that_the_config_leaves_out_gets_a_warning(tmp_path, caplog):
    edit_tensors(write_tiny_model(tmp_path), lambda tensors: tensors.update({"lm_head.bias": torch.zeros(320)}))
    load(tmp_path)
    assert "lm_head.bias" in caplog.text


def test_file_with_an_unpadded_header_loads(tiny_target, tmp_path):
    path = write_tiny_model(tmp_path) / "model.safetensors"
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    path.write_bytes((length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :])
    assert torch.equal(our_logits(load(tmp_path)), our_logits(load(tiny_target)))


@pytest.mark.parametrize(
    ("edit", "shared"),
    [
        (lambda tensors: None, True),
        (lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDINGS].clone()}), True),
        (lambda tensors: tensors.update({"lm_head.weight": tensors.pop(EMBEDDINGS)}), True),
        (lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDINGS].flip(0)}), False),
    ],
    ids=["embeddings only", "saved twice", "output only", "tied in name only"],
)
def test_tied_embeddings_are_stored_once_unless_they_differ(tmp_path, edit, shared):
    edit_tensors(write_tiny_model(tmp_path, tie_word_embeddings=True), edit)
    model = load(tmp_path)
    assert (model.embeddings is model.output) == shared
    assert_close(our_logits(model), oracle_logits(load_oracle(tmp_path)))


def test_int4_keeps_the_output_layer_and_embeddings_in_int8(tiny_target):
    model = load(tiny_target, quantization="int4")
    storages = {(matrix.role, packed.storage) for matrix, packed in model.parameters.matrices.items()}
    assert storages == {("layer", "int4"), ("table", "int8")}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_spec_foresees_the_memory_of_weights_and_pages(tmp_path, family, quantization):
    spec = read_spec(Checkpoint.open(write_tiny_model(tmp_path, family)))
    model = load(tmp_path, dtype="bfloat16", quantization=quantization)
    [pages] = new_runner(model, 1).cache.state.pages.values()
    assert spec.weight_bytes(quantization or "bfloat16") == model.nbytes
    assert spec.page_bytes("float32") == pages.keys.nbytes + pages.values.nbytes


def test_spec_reads_the_dtype_under_its_older_name(tmp_path):
    path = write_tiny_model(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": None, "torch_dtype": "bfloat16"}))
    assert read_spec(Checkpoint.open(tmp_path)).dtype == "bfloat16"


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
def test_only_the_matrix_being_packed_is_mapped(tmp_path):
    def mappings():
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    class Watcher(ReferenceOps):
        def pack(self, parts, *args):
            assert 1 <= mappings() <= len(parts)
            return super().pack(parts, *args)

    model = load(write_tiny_model(tmp_path), Watcher(), quantization="int8")
    assert model.nbytes and mappings() == 0
