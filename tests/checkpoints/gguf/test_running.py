"""A quantized file as a target, a drafter and a teacher."""

import json
import logging

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM, SamplingParams
from forerun.checkpoints.cache.folder import heads_folder
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.drafters.head.folder import cached_head, read_head
from forerun.errors import ModelError
from forerun.ops import create_ops
from forerun.ops.reference import ReferenceOps
from forerun.runtime.loader import load_parameters
from forerun.runtime.spec import Storages, read_spec
from tests.checkpoints.gguf.test_blocks import GRIDS, random_rows
from tests.checkpoints.gguf.writing import Type, write_gguf
from tests.heads import train_head, write_random_head
from tests.oracle import assert_close, load, our_logits
from tests.tiny import write_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def q5_1(tiny_target, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf", tiny_target, Type.Q5_1)


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    """The target in safetensors, with the values that the gguf package says that Q5_1 has."""
    folder = write_tiny_model(tmp_path_factory.mktemp("rounded"))
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if tensors[name].ndim == 2]:
        tensors[name] = torch.from_numpy(gguf.dequantize(gguf.quantize(tensors[name].numpy(), Type.Q5_1), Type.Q5_1))
    save_file(tensors, folder / "model.safetensors")
    return folder


def generate(model, **settings):
    with LLM(str(model), **{"speculative_model": None, "dtype": "float32", "backend": "reference"} | settings) as llm:
        return llm.chat([{"role": "user", "content": "what is it"}], GREEDY)[0].outputs[0].token_ids


def test_quantized_file_runs_on_its_exact_values(q5_1, rounded):
    expected = our_logits(load(rounded))
    assert_close(our_logits(load(q5_1)), expected)
    # The kernels may round activations to eight bits.
    assert (our_logits(load(q5_1, create_ops("cpu"))) - expected).std() < 0.05 * expected.std()


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", *GRIDS.split()])
def test_file_of_one_to_three_bits_stays_packed_and_gives_the_logits_of_its_values(tmp_path, name, caplog):
    folder, rows = write_tiny_model(tmp_path, intermediate_size=256), random_rows(Type[name], 64, 256)
    values, tensors = torch.from_numpy(gguf.dequantize(rows, Type[name])), load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"] = values
    tensors["model.layers.0.mlp.up_proj.weight"] /= 16 * values.std()  # so that the layer's output has the usual size
    save_file(tensors, folder / "model.safetensors")
    packed = {"blk.0.ffn_down.weight": (rows, Type[name])}
    path = write_gguf(tmp_path / "tiny.gguf", folder, edit=lambda tensors: tensors | packed)
    wide, model = load(folder), load(path, create_ops("cpu"))
    assert_close(our_logits(load(path)), expected := our_logits(wide))
    assert (our_logits(model) - expected).std() < 0.02 * expected.std()
    assert 8 * (load(folder, create_ops("cpu")).nbytes - model.nbytes) > (32 - 4.4) * values.numel()
    assert not caplog.records


def test_split_file_is_the_same_model_by_any_of_its_names(tiny_target, q5_1, tmp_path):
    write_gguf(tmp_path / "tiny-Q5_1.gguf", tiny_target, Type.Q5_1, parts=3)
    assert torch.equal(our_logits(load(tmp_path)), our_logits(load(q5_1)))
    for name in (tmp_path / "tiny-Q5_1-00002-of-00003.gguf", f"{tmp_path}:Q5_1"):
        assert fingerprint(Checkpoint.open(name)) == fingerprint(Checkpoint.open(q5_1))


def test_file_needs_no_suffix_and_gives_its_sampling_defaults(tiny_target, tmp_path):
    path = write_gguf(tmp_path / "sha256-0", tiny_target, metadata={"general.sampling.temp": 0.7})
    assert Checkpoint.open(path).generation_config == {"temperature": 0.7}


@pytest.mark.ranks
def test_text_is_the_same_on_two_ranks_and_with_a_file_as_the_drafter(tiny_drafter, q5_1, rounded, tmp_path):
    drafter = write_gguf(tmp_path / "drafter.gguf", tiny_drafter, Type.Q4_0)
    settings = {"speculative_model": str(drafter), "num_speculative_tokens": 2, "tensor_parallel_size": 2}
    assert generate(q5_1, **settings) == generate(rounded)


@pytest.mark.parametrize(
    ("quantization", "ranks", "bits"),
    [(None, 1, 6), ("int8", 1, 6), ("int4", 1, 4.5), (None, 2, 6), (None, 4, 32)],  # four ranks cut a block
)
def test_memory_is_counted_in_the_formats_that_are_loaded(q5_1, quantization, ranks, bits):
    checkpoint = Checkpoint.open(q5_1)
    spec = read_spec(checkpoint).part(1 % ranks, ranks)
    matrices = load_parameters(checkpoint, spec, ReferenceOps(), Storages.of("float32", quantization)).matrices
    output = next(matrix for matrix in matrices if matrix.parts[0].name.endswith("o_proj.weight"))
    assert matrices[output].nbytes == output.size * bits / 8
    spec.dtype = "float32"
    assert spec.weight_bytes(quantization or "float32") == sum(matrix.nbytes for matrix in matrices.values())


def test_widening_is_reported_with_its_cost(tmp_path, caplog):
    folder = write_tiny_model(tmp_path, intermediate_size=256)
    rare = {"blk.0.ffn_down.weight": (random_rows(Type.TQ2_0, 64, 256), Type.TQ2_0)}
    model = load(write_gguf(tmp_path / "tiny.gguf", folder, edit=lambda tensors: tensors | rare))
    assert "TQ2_0, which Forerun widens" in caplog.text
    assert model.nbytes == load(folder).nbytes


def test_head_of_the_original_is_found_and_that_of_another_model_is_refused(
    tiny_target, tiny_drafter, q5_1, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path))
    target = Checkpoint.open(q5_1)
    other = write_random_head(heads_folder() / "a", tiny_drafter)
    assert cached_head(target) is None
    own = write_random_head(heads_folder() / "b", tiny_target)
    assert cached_head(target) == own
    assert read_head(Checkpoint.open(own), target, read_spec(target)).spec.hidden_size == 64
    with pytest.raises(ModelError, match="was trained for"):
        read_head(Checkpoint.open(other), target, read_spec(target))

    config = json.loads((own / "config.json").read_text())
    del config["target"]["lineage"]
    (own / "config.json").write_text(json.dumps(config))
    read_head(Checkpoint.open(own), target, read_spec(target))
    assert "too old to tell" in caplog.text


def test_head_is_trained_on_a_file_and_drafts_for_it(q5_1, rounded, tmp_path, caplog):
    head = train_head(q5_1, tmp_path / "head", tokens=6000, epochs=1, teacher_quantization="auto")
    with caplog.at_level(logging.INFO, "forerun"):
        assert generate(q5_1, speculative_model=str(head), quantization="int8") == generate(rounded)
    assert "is quantized already" in caplog.text
