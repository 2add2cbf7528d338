"""Tiny random checkpoints of every family, which transformers' own classes build and save.

Their sizes are uneven, their windows are shorter than the texts, and their configs use the keys of published ones.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.oracle import TEXT
from tests.tiny import CONTEXT, EOS, write_tiny_tokenizer

FULL, SLIDING = "full_attention", "sliding_attention"
ABSENT = object()

_TOKENS = {"vocab_size": 333, "bos_token_id": 1, "eos_token_id": EOS, "pad_token_id": 0}
_SIZES = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
_MIXED = {"layer_types": [SLIDING, FULL], "sliding_window": 9}
_GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 1.5}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 44}
_QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_QWEN3_5 = {
    "head_dim": 24,
    "full_attention_interval": 2,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [1, 1, 1]},
}
_QWEN4 = _QWEN3_5 | {
    "rope_parameters": _QWEN3_5["rope_parameters"] | {"partial_rotary_factor": 0.25},
    "hc_lowrank": 11,
    "indexer_n_heads": 17,  # so many that no two groups score 0, a tie which transformers leaves to chance
    "indexer_kv_heads": 1,
    "indexer_head_dim": 10,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
_QWEN4_MOE = _QWEN4 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 52, "ngram_vocab_size_base": 50}
_GEMMA4 = {"head_dim": 12, "global_head_dim": 24, "hidden_size_per_layer_input": 0, **_MIXED}
_QWEN3_VL = {"head_dim": 20, "rope_scaling": {"rope_type": "default", "mrope_section": [4, 3, 3]}}
_SIGMOID_EXPERTS = {"n_routed_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
_SIGMOID_EXPERTS |= {"routed_scaling_factor": 2.5}
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 32.0, "original_max_position_embeddings": 16}
MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 72}

CONFIGS = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "qwen2": {},
    "qwen3": {"head_dim": 20},
    "gpt2": {"n_embd": 72, "n_inner": 100, "n_layer": 2, "n_head": 6, "n_positions": CONTEXT},
    "smollm3": {"no_rope_layers": [1, 0], "sliding_window": None},
    "olmo2": {"num_key_value_heads": 1},
    "olmo3": {"rope_scaling": _YARN | {"attention_factor": 1.2}, "rope_theta": 5e5, **_MIXED},
    "granite": {"attention_bias": True, "mlp_bias": True, **_GRANITE},
    "granitemoe": {"tie_word_embeddings": True, **_GRANITE, **_EXPERTS},
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 9},
    "gemma3": {
        "model_type": "gemma3_text",
        "head_dim": 20,
        "query_pre_attn_scalar": 30,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window": 9,
        "sliding_window_pattern": 2,
    },
    "gemma4": {
        "model_type": "gemma4_text",
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 333,
        "final_logit_softcapping": 6.0,
    },
    "gemma4-experts": {
        "model_type": "gemma4_text",
        **_GEMMA4,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 44,
    },
    "mixtral": _EXPERTS,
    "qwen3_moe": {"mlp_only_layers": [0], **_QWEN_EXPERTS},
    "gpt_oss": {"head_dim": 20, "sliding_window": 9, "rope_scaling": _YARN | {"truncate": False}, **_EXPERTS},
    "qwen3_5": {"model_type": "qwen3_5_text", **_QWEN3_5},
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": 52,
        **_QWEN3_5,
        **_QWEN_EXPERTS,
    },
    "qwen4": {"model_type": "qwen4_text", **_QWEN4, "hc_count": 3, "indexer_budget": 6, "indexer_compress_ratio": 3},
    "qwen4_exp": {
        "model_type": "qwen4_exp_text",
        **_QWEN4_MOE,
        "layer_types": ["linear_attention", FULL],
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [1],
        "ple_embed_dim": 30,
        "heads_per_ngram": 3,
        "split_ngram_parts": 4,
        "eos_token_id": [TEXT[8], EOS],  # the texts and trees of the tests hold the token that cuts n-grams
    },
    "qwen4_moe": {
        "model_type": "qwen4_moe_text",
        **_QWEN4_MOE,
        "num_hidden_layers": 3,
        "ple_layer_ids": [1, 3],
        "ngram_size": 4,
        "heads_per_ngram": 2,
        "ple_conv_kernel_size": 3,
        "split_ngram_parts": 2,
        "eos_token_id": 13,
    },
    "lfm2": {"full_attn_idxs": [1], "conv_bias": True, "block_ff_dim": 160, "block_multiple_of": 12},
    "lfm2_moe": {"layer_types": ["conv", FULL], "num_dense_layers": 1, "routed_scaling_factor": 1.5, **_QWEN_EXPERTS},
    "lfm3": {"num_hidden_layers": 3, "layer_types": ["conv", SLIDING, FULL], "sliding_window": 9, "head_dim": 20},
    "qwen3_next": {"shared_expert_intermediate_size": 52, **_QWEN3_5, **_QWEN_EXPERTS, "rope_parameters": None},
    "qwen3_vl": {"model_type": "qwen3_vl_text", **_QWEN3_VL},
    "qwen3_vl_moe": {"model_type": "qwen3_vl_moe_text", **_QWEN3_VL, **_QWEN_EXPERTS},
    "ministral3": {"head_dim": 20, "rope_parameters": MINISTRAL_ROPE},
    "glm4_moe": {
        "head_dim": 20,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_shared_experts": 2,
        **_SIGMOID_EXPERTS,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "shared_intermediate_size": 52,
        "mamba_n_heads": 8,
        "mamba_d_state": 10,
        **_GRANITE,
        **_EXPERTS,
    },
    "nemotron_h": {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M-*E",
        "head_dim": 20,
        "mamba_num_heads": 12,
        "mamba_head_dim": 6,
        "n_groups": 4,
        "ssm_state_size": 10,
        "moe_shared_expert_intermediate_size": 52,
        **_SIGMOID_EXPERTS,
    },
}
"""A name before its hyphen is the family's."""


class Case(NamedTuple):
    folder: Path
    oracle: transformers.PreTrainedModel

    @cache  # noqa: B019
    def logits(self, tokens):
        """transformers' logits for a tuple of tokens."""
        with torch.no_grad():
            return self.oracle(torch.tensor([tokens]), use_cache=False).logits[0]


def config_of(name, **changes):
    """A change to `ABSENT` leaves a field out."""
    sizes = {} if name == "gpt2" else _SIZES
    config = {"model_type": name} | _TOKENS | sizes | CONFIGS[name] | changes
    return {key: value for key, value in config.items() if value is not ABSENT}


def build(folder, config, auto=transformers.AutoModelForCausalLM):
    """The folder holds `config` as it was given, without what transformers adds to it."""
    if config["model_type"].startswith("qwen3_vl"):  # transformers has no class for its text side alone
        vision = QWEN_VISION | {"deepstack_visual_indexes": [], "num_position_embeddings": 4, "patch_size": 2}
        outer = {"model_type": config["model_type"].removesuffix("_text"), "vision_config": vision}
        config = outer | {"text_config": config, "tie_word_embeddings": config.get("tie_word_embeddings", False)}
        auto = transformers.AutoModelForImageTextToText
    folder.mkdir(exist_ok=True)
    path = folder / "config.json"
    path.write_text(json.dumps(config))
    oracle = auto.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    _randomize(oracle)
    save(oracle, folder)
    path.write_text(json.dumps(config))
    write_tiny_tokenizer(folder)
    return Case(folder, oracle.float())


def save(model, folder):
    """With the names and the arrangement of a published model."""
    model.save_pretrained(folder)
    if model.config.model_type == "qwen3_vl_moe":
        tensors = load_file(folder / "model.safetensors")
        tensors |= {name: stack.mT.contiguous() for name, stack in tensors.items() if ".experts." in name}
        save_file(tensors, folder / "model.safetensors")


def _randomize(model):
    """transformers starts norms, biases and scalars at 0 or 1, where a mistake in their use would not show."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("lm_head.weight", "embed_tokens.weight", "wte.weight")):
            tensor.copy_(noise * 2 / tensor.shape[-1] ** 0.5)
        elif name.endswith(("model.norm.weight", "embedding_norm.weight", "ln_f.weight")):
            tensor.add_(0.3 * noise).sub_(2 * (noise < 0))  # mixed signs keep a tied model from repeating its input
        elif name.endswith("A_log"):
            tensor.copy_(noise - 2)  # a slow decay, so that the state of distant tokens matters
        elif name.endswith(("bias", "sinks")):
            tensor.copy_(0.4 * noise)
        elif tensor.ndim < 2:
            tensor.add_(0.2 * noise)
        else:
            # Large gates reach gpt-oss's clamp.
            gain = 4 if model.config.model_type == "gpt_oss" and name.endswith("gate_up_proj") else 1
            tensor.copy_(noise * gain / tensor.shape[-1] ** 0.5)
