"""Adapters are written here in PEFT's layout. The expected logits come from adding each update at run time."""

import json

import pytest
import torch
from safetensors.torch import save_file

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.errors import ModelError
from forerun.ops.reference import ReferenceOps
from forerun.runtime.loader import load_model
from tests.families.cases import build, config_of
from tests.oracle import assert_close, load, load_oracle, oracle_logits, our_logits
from tests.tiny import write_tiny_model, write_tiny_tokenizer

QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"


def random(*shape):
    return 0.1 * torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def write_adapter(folder, base, tensors=None, **config):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 4, "lora_alpha": 8} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    named = {f"base_model.model.{name}": tensor for name, tensor in (tensors or {}).items()}
    save_file(named, folder / "adapter_model.safetensors")
    return folder


def adapt_linear(oracle, module, inputs, outputs, scale, rank=4):
    a, b = random(rank, inputs), random(outputs, rank) * 2
    oracle.get_submodule(module).register_forward_hook(lambda _, args, y: y + scale * args[0] @ a.T @ b.T)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


@pytest.mark.parametrize(
    ("config", "down_rank", "query_scale", "down_scale"),
    [
        ({}, 4, 2, 2),
        ({"use_rslora": True}, 4, 4, 4),
        ({"rank_pattern": {"down_proj": 16}}, 16, 2, 0.5),
        ({"alpha_pattern": {"proj": 99, r"^model.layers.\d.mlp.down_proj": 20, "down_proj": 99}}, 4, 2, 5),
    ],
)
def test_adapter_is_merged_at_its_scale(tiny_target, tmp_path, config, down_rank, query_scale, down_scale):
    oracle = load_oracle(tiny_target)
    tensors = adapt_linear(oracle, QUERY, 64, 64, query_scale)
    tensors |= adapt_linear(oracle, DOWN, 128, 64, down_scale, down_rank)
    assert_close(our_logits(load(write_adapter(tmp_path, tiny_target, tensors, **config))), oracle_logits(oracle))


def test_adapter_merges_into_gpt2s_transposed_matrices(tmp_path):
    base = write_tiny_model(tmp_path / "base", "gpt2")
    oracle = load_oracle(base)
    tensors = adapt_linear(oracle, "transformer.h.0.attn.c_attn", 64, 192, 2)
    tensors |= adapt_linear(oracle, "transformer.h.1.attn.c_proj", 64, 64, 2)
    adapter = write_adapter(tmp_path / "adapter", base, tensors, fan_in_fan_out=True)
    assert_close(our_logits(load(adapter)), oracle_logits(oracle))


def test_adapter_merges_into_granites_router_under_its_older_name(tmp_path):
    base, oracle = build(tmp_path / "base", config_of("granitemoe"))
    router, a, b = "model.layers.0.block_sparse_moe.router", random(4, 72), random(5, 4)
    oracle.get_submodule(router).weight.data += 2 * b @ a
    tensors = {f"{router}.layer.lora_A.weight": a, f"{router}.layer.lora_B.weight": b}
    assert_close(our_logits(load(write_adapter(tmp_path / "adapter", base, tensors))), oracle_logits(oracle))


def test_adapted_embeddings_leave_a_tied_output_layer_as_it_was(tmp_path):
    base = write_tiny_model(tmp_path / "base", tie_word_embeddings=True)
    oracle = load_oracle(base)
    a, b = random(4, 320), random(64, 4)
    oracle.model.embed_tokens.register_forward_hook(lambda _, args, y: y + 2 * a.T[args[0]] @ b.T)
    tensors = {"model.embed_tokens.lora_embedding_A": a, "model.embed_tokens.lora_embedding_B": b}
    assert_close(our_logits(load(write_adapter(tmp_path / "adapter", base, tensors))), oracle_logits(oracle))


def test_saved_modules_replace_the_bases(tmp_path):
    base = write_tiny_model(tmp_path / "base", tie_word_embeddings=True)
    oracle = load_oracle(base)
    tensors = {"lm_head.weight": random(320, 64), "model.norm.weight": 1 + random(64)}
    oracle.lm_head.weight, oracle.model.norm.weight = map(torch.nn.Parameter, tensors.values())
    adapter = write_adapter(tmp_path / "adapter", base, tensors, modules_to_save=["lm_head", "norm"])
    assert_close(our_logits(load(adapter)), oracle_logits(oracle))


def test_adapters_own_tokenizer_is_preferred(tiny_target, tmp_path):
    write_adapter(tmp_path, tiny_target)
    assert Checkpoint.open(tmp_path).folder == tiny_target
    write_tiny_tokenizer(tmp_path)
    assert Checkpoint.open(tmp_path).folder == tmp_path


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora.*merge_and_unload"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path.*missing"),
        ({"base_model_name_or_path": "/no/such/base"}, "base_model_name_or_path.*no folder /no/such/base"),
    ],
)
def test_adapter_that_cannot_be_merged_is_refused_at_open(tiny_target, tmp_path, config, message):
    with pytest.raises(ModelError, match=message):
        Checkpoint.open(write_adapter(tmp_path, tiny_target, **config))


def test_pickled_adapter_is_refused(tiny_target, tmp_path):
    (write_adapter(tmp_path, tiny_target) / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(ModelError, match="pickle"):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({f"{QUERY}.lora_A.weight": (4, 64)}, "does not fit"),
        ({f"{QUERY}.lora_A.weight": (4, 32), f"{QUERY}.lora_B.weight": (64, 4)}, r"does not fit.*\[4, 32\]"),
        ({"model.layers.7.mlp.up_proj.lora_A.weight": (4, 64)}, "layers.7.*does not have"),
        ({f"{QUERY}.lora_magnitude_vector": (64,)}, "lora_magnitude_vector"),
        ({"lm_head.weight": (322, 64)}, "grew the vocabulary"),
    ],
)
def test_adapter_for_another_base_is_refused(tiny_target, tmp_path, shapes, message):
    write_adapter(tmp_path, tiny_target, {name: random(*shape) for name, shape in shapes.items()})
    with pytest.raises(ModelError, match=message):
        load(tmp_path)


def test_lora_path_goes_onto_the_given_model_whatever_base_it_names(tiny_target, tmp_path):
    oracle = load_oracle(tiny_target)
    adapter = write_adapter(tmp_path, "/of/another/machine", adapt_linear(oracle, QUERY, 64, 64, 2))
    checkpoint = Checkpoint.of(EngineConfig(model=str(tiny_target), lora_path=str(adapter)))
    assert_close(our_logits(load_model(checkpoint, ReferenceOps(), "float32")), oracle_logits(oracle))
    with pytest.raises(ModelError, match="is no LoRA adapter"):
        Checkpoint.of(EngineConfig(model=str(tiny_target), lora_path=str(tiny_target)))
