"""Each format against its own library's dequantization."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.readers import open_tensors
from forerun.errors import ModelError
from forerun.ops import create_ops
from forerun.ops.blocks import QuantizedMatrix
from forerun.ops.parameters import Part
from forerun.ops.reference import ReferenceOps
from forerun.runtime.lineage import lineage
from forerun.runtime.loader import load_parameters
from forerun.runtime.spec import Storages, read_spec
from tests.checkpoints.quantized.record import CONFIGS, RECORDED, SIZE
from tests.families.cases import build, config_of
from tests.oracle import TEXT, assert_close, load, our_logits
from tests.tiny import write_tiny_model

SQUARE = {"intermediate_size": SIZE, "num_key_value_heads": 4, "num_hidden_layers": 1}
OUTPUT = "model.layers.0.self_attn.o_proj"


def write_model(folder, name, quantized=True, edit=lambda tensors: tensors, **settings):
    """Every matrix of its layer is the recorded one, as it is stored or else as its values."""
    write_tiny_model(folder, **SQUARE, **({"quantization_config": CONFIGS[name] | settings} if quantized else {}))
    recorded, tensors = load_file(RECORDED), load_file(folder / "model.safetensors")
    own = {key.partition("/")[2]: tensor for key, tensor in recorded.items() if key.startswith(f"{name}/")}
    for module in [key.removesuffix("weight") for key in tensors if key.endswith("_proj.weight")]:
        del tensors[f"{module}weight"]
        tensors |= {
            module + key: each.clone() for key, each in (own if quantized else {"weight": recorded[name]}).items()
        }
    save_file(edit(tensors), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", CONFIGS)
def test_matrix_has_its_librarys_values_and_the_model_runs_on_them(name, tmp_path, caplog):
    quantized, floats = write_model(tmp_path / "quantized", name), write_model(tmp_path / "floats", name, False)
    part = Part(f"{OUTPUT}.weight", (SIZE, SIZE), (range(SIZE),))
    (matrix,) = open_tensors(Checkpoint.open(quantized), torch.float32).read([part])
    assert isinstance(matrix, QuantizedMatrix)
    assert torch.equal(matrix.dequantize(), load_file(RECORDED)[name])

    expected = our_logits(load(floats))
    assert_close(our_logits(load(quantized)), expected)
    # The kernels may round activations to eight bits.
    assert (our_logits(load(quantized, create_ops("cpu"))) - expected).std() < 0.05 * expected.std()
    assert lineage(Checkpoint.open(quantized)) == lineage(Checkpoint.open(floats))
    assert not caplog.records


@pytest.mark.parametrize("name", ["awq", "gptq", "gptq-scattered", "gptq-8", "fp8"])
def test_second_of_two_ranks_gets_its_columns_in_the_memory_that_was_counted(name, tmp_path):
    checkpoint, ops = Checkpoint.open(write_model(tmp_path, name)), ReferenceOps()
    spec = read_spec(checkpoint).part(1, 2)
    matrices = load_parameters(checkpoint, spec, ops, Storages.of("float32")).matrices
    (output,) = (packed for matrix, packed in matrices.items() if matrix.parts[0].name == f"{OUTPUT}.weight")
    assert torch.equal(ops.embed(output, torch.arange(SIZE)), load_file(RECORDED)[name][:, SIZE // 2 :])
    assert spec.weight_bytes("float32") == sum(packed.nbytes for packed in matrices.values())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("awq", {"modules_to_not_convert": ["o_proj"]}),
        ("gptq", {"dynamic": {"-:.*o_proj": {}}}),
        ("packed", {"ignore": ["lm_head", OUTPUT]}),
        ("packed", {"ignore": ["re:.*o_proj"]}),
    ],
)
def test_module_that_the_config_leaves_alone_is_read_and_counted_as_floats(name, settings, tmp_path):
    def in_floats(tensors):
        others = {key: tensor for key, tensor in tensors.items() if not key.startswith(OUTPUT)}
        return others | {f"{OUTPUT}.weight": load_file(RECORDED)[name]}

    model = load(write_model(tmp_path / "mixed", name, edit=in_floats, **settings))
    assert_close(our_logits(model), our_logits(load(write_model(tmp_path / "floats", name, False))))
    assert model.spec.weight_bytes("float32") == model.nbytes


def test_spare_tensors_that_writers_add_pass_without_a_warning(tmp_path, caplog):
    spare = {f"{OUTPUT}.bias": torch.zeros(SIZE), f"{OUTPUT}.input_scale": torch.ones(1)}
    load(write_model(tmp_path, "gptq", edit=lambda tensors: tensors | spare))
    assert not caplog.records
    load(write_model(tmp_path, "gptq", edit=lambda tensors: tensors | {f"{OUTPUT}.bias": torch.ones(SIZE)}))
    assert "o_proj.bias" in caplog.text


def test_experts_in_mxfp4_give_the_logits_of_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config = config_of("gpt_oss", hidden_size=64, intermediate_size=32)
    case = build(tmp_path, config)
    tensors, random = load_file(tmp_path / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, parameter in case.oracle.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=random)
            scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8, generator=random)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    model = load(tmp_path)
    assert_close(our_logits(model), case.logits(tuple(TEXT)))
    assert model.spec.weight_bytes("float32") == model.nbytes


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"group_size": 64}, {}, r"q_proj.qzeros in .* is I32 \[2, 8\], but the config calls for I32 \[1, 8\]"),
        ({"bits": 8}, {}, r"q_proj.qweight in .*model.safetensors is I32 \[8, 64\]"),
        ({}, {f"{OUTPUT}.scales": None}, f"lacks the scales of {OUTPUT}"),
        ({}, {f"{OUTPUT}.g_idx": torch.full([SIZE], 9, dtype=torch.int32)}, "g_idx .* 32 inputs in each group"),
    ],
)
def test_tensor_that_does_not_fit_the_config_is_named(settings, changes, message, tmp_path):
    def edit(tensors):
        return {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}

    with pytest.raises(ModelError, match=message):
        load(write_model(tmp_path, "gptq", edit=edit, **settings))


def weights(**changes):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | changes}}}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"version": "gemv"}, 'version to "gemv"'),
        ("awq", {"group_size": 16}, "group_size to 16"),
        ("gptq", {"bits": 3}, "bits to 3"),
        ("gptq", {"dynamic": {"+:.*mlp": {"bits": 2}}}, "bits to 2"),
        ("gptq", {"dynamic": {"-:(": {}}}, "bad pattern"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("fp8", {"scale_fmt": "ue8m0"}, "ue8m0"),
        ("fp8", {"weight_block_size": [128]}, "weight_block_size"),
        ("packed", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("packed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("packed", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("packed", weights(num_bits=3), "num_bits to 3"),
        ("packed", weights(strategy="tensor_group"), "tensor_group"),
    ],
)
def test_variant_that_is_not_implemented_is_refused_from_the_config_alone(name, settings, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": CONFIGS[name] | settings}))
    with pytest.raises(ModelError, match=message):
        Checkpoint.open(tmp_path)


def test_random_weights_and_adapters_refuse_a_quantized_model(tmp_path):
    base = write_model(tmp_path / "base", "awq")
    with pytest.raises(ModelError, match="Random weights"):
        Checkpoint.open_dummy(str(base))
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(ModelError, match="base is quantized"):
        Checkpoint.open(tmp_path)
