"""One model, in each of the forms in which it may have been saved."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.runtime.spec import read_spec
from tests.families.cases import ABSENT, CONFIGS, QWEN_VISION, build, config_of
from tests.oracle import TEXT, assert_close, load, our_logits
from tests.tiny import EOS

SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma3": {"vision_config": SIGLIP | {"image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": SIGLIP | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4},
        "audio_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8},
    },
    "qwen3_5": {"vision_config": QWEN_VISION, "tie_word_embeddings": True},
    "qwen3_5_moe": {"vision_config": QWEN_VISION},
    "qwen4_exp": {"vision_config": QWEN_VISION},
    "lfm2": {"model_type": "lfm2_vl", "vision_config": SIGLIP, "projector_hidden_size": 8},
    "lfm3": {"model_type": "lfm3_vl", "vision_config": SIGLIP | {"num_key_value_heads": 2}, "projector_hidden_size": 8},
    "mistral": {"model_type": "mistral3", "vision_config": SIGLIP, "tie_word_embeddings": False},
    "ministral3": {"model_type": "mistral3", "vision_config": SIGLIP, "tie_word_embeddings": True},
}


def assert_loads_without_a_warning(folder, case, caplog):
    expected = case.logits(tuple(TEXT))
    caplog.clear()
    with caplog.at_level(logging.INFO, "forerun"):
        assert_close(our_logits(load(folder)), expected)
    assert [record.message for record in caplog.records if record.levelno > logging.INFO] == []


def copy_with(case, folder, edit):
    """`edit` gives the tensors to save, from those that transformers saved."""
    shutil.copytree(case.folder, folder, dirs_exist_ok=True)
    tensors = edit(load_file(case.folder / "model.safetensors"))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", CONFIGS)
def test_the_config_and_the_names_that_transformers_uses_today_load(case, tmp_path, caplog):
    """The cases themselves have a published model's keys and names."""
    case.oracle.save_pretrained(tmp_path, save_original_format=False)
    assert_loads_without_a_warning(tmp_path, case, caplog)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_multimodal_model_loads_its_text_side_and_says_so(name, tmp_path, caplog):
    config = {"model_type": name, "text_config": config_of(name), **WRAPPERS[name]}
    case = build(tmp_path / "published", config, AutoModelForImageTextToText)
    case.oracle.save_pretrained(tmp_path / "today", save_original_format=False)
    for folder in (case.folder, tmp_path / "today"):
        assert_loads_without_a_warning(folder, case, caplog)
        assert "Only the text side" in caplog.text


def test_unified_gemma_4_loads_its_text_side_with_its_own_defaults(tmp_path, caplog):
    text = config_of("gemma4", model_type="gemma4_unified_text", hidden_size_per_layer_input=ABSENT)
    vision = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}
    config = {"model_type": "gemma4_unified", "text_config": text, "vision_config": vision, "audio_config": {}}
    case = build(tmp_path, config, AutoModelForImageTextToText)
    assert_loads_without_a_warning(case.folder, case, caplog)


def test_a_multimodal_config_may_give_the_type_and_the_end_tokens_on_either_level(tmp_path):
    (tmp_path / "model.safetensors").touch()
    for outer, inner, eos in [
        ({"torch_dtype": "bfloat16", "eos_token_id": [7]}, {}, {7, EOS}),
        ({}, {"dtype": "bfloat16"}, {EOS}),
    ]:
        config = {"model_type": "gemma3", "text_config": config_of("gemma3", **inner), **outer}
        (tmp_path / "config.json").write_text(json.dumps(config))
        checkpoint = Checkpoint.open(tmp_path)
        assert (read_spec(checkpoint).dtype, checkpoint.eos_tokens) == ("bfloat16", eos)


@pytest.mark.parametrize(
    ("name", "spare"),
    [
        ("qwen3_5", "mtp.layers.0.mlp.up_proj.weight"),
        ("glm4_moe", "model.layers.2.eh_proj.weight"),
        ("gemma4", "model.layers.3.self_attn.k_proj.weight"),
        ("gpt2", "transformer.h.0.attn.bias"),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
    ],
)
def test_a_tensor_that_published_models_hold_to_spare_gets_no_warning(case, spare, tmp_path, caplog):
    assert_loads_without_a_warning(copy_with(case, tmp_path, lambda old: old | {spare: torch.ones(2)}), case, caplog)


@pytest.mark.parametrize(("name", "old", "new"), [("gpt2", "transformer.", ""), ("olmo2", "", "_orig_mod.")])
def test_another_prefix_loads(case, old, new, tmp_path, caplog):
    copy_with(case, tmp_path, lambda tensors: {new + key.removeprefix(old): each for key, each in tensors.items()})
    assert_loads_without_a_warning(tmp_path, case, caplog)


@pytest.mark.parametrize("name", ["granite"])
def test_projections_that_a_fine_tune_fused_load(case, tmp_path, caplog):
    def fuse(tensors):
        for fused, roles in {"qkv": ["q", "k", "v"], "gate_up": ["gate", "up"]}.items():
            first = f".{roles[0]}_proj."
            for key in [key for key in tensors if first in key]:
                parts = [tensors.pop(key.replace(first, f".{role}_proj.")) for role in roles]
                tensors[key.replace(first, f".{fused}_proj.")] = torch.cat(parts)
        return tensors

    assert_loads_without_a_warning(copy_with(case, tmp_path, fuse), case, caplog)


@pytest.mark.parametrize("name", ["gpt_oss"])
def test_interleaved_experts_that_a_fine_tune_made_ordinary_modules_load(case, tmp_path, caplog):
    def unstack(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            block, stack = key.rsplit(".", 1)
            for number, expert in enumerate(tensors.pop(key)):
                kind, rows = ("bias", expert) if stack.endswith("bias") else ("weight", expert.T)
                roles = {"down": rows} if stack.startswith("down") else {"gate": rows[::2], "up": rows[1::2]}
                tensors |= {f"{block}.{number}.{role}_proj.{kind}": own for role, own in roles.items()}
        return tensors

    assert_loads_without_a_warning(copy_with(case, tmp_path, unstack), case, caplog)


@pytest.mark.parametrize("name", ["qwen3_vl_moe"])
def test_transposed_stacks_of_experts_in_fp8_keep_their_values(case, tmp_path):
    """As in Qwen's own FP8 files, the scales are transposed with them."""
    floats = {}

    def quantize(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            stack = tensors[key]
            assert stack.shape[1:] in ((72, 88), (44, 72))
            scales = torch.rand(len(stack), *(-(-length // 32) for length in stack.shape[1:])) / 100 + 0.005
            each = scales.repeat_interleave(32, 1).repeat_interleave(32, 2)[:, : stack.shape[1], : stack.shape[2]]
            tensors |= {key: (stack / each).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
            floats[key] = tensors[key].float() * each
        return tensors

    config = copy_with(case, tmp_path / "fp8", quantize) / "config.json"
    scheme = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    config.write_text(json.dumps(json.loads(config.read_text()) | scheme))
    expected = our_logits(load(copy_with(case, tmp_path / "floats", lambda tensors: tensors | floats)))
    assert_close(our_logits(load(config.parent)), expected)
