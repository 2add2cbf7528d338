"""The config that transformers would have for the model in a GGUF file.

transformers' own conversion lacks several of our families, and drops the rotary scaling that a file keeps in tensors.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from forerun.checkpoints.gguf.header import GgufTensor
from forerun.config.model_fields import Fields
from forerun.errors import ModelError

_Config = dict[str, Any]
_FULL, _SLIDING = "full_attention", "sliding_attention"
_MOST_LAYERS = 1024
_GEMMA3_27B_LAYERS = 62
_GEMMA3_SCALED_CONTEXT = 131_072
_PHI3_UNSCALED_CONTEXT = 4096
_OLLAMAS_KEYS = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
_ROPE_SETTING = re.compile(r"rope\..*(freq_base|theta|scal)")
_KNOWN_ROPE_SETTING = re.compile(
    r"rope\.((global\.|local\.)?freq_base|freq_base_swa|scale_linear|scaling\.(type|factor|attn_factor|finetuned"
    r"|original_context_length|yarn_(attn_factor|ext_factor|log_multiplier|beta_fast|beta_slow|truncate)))"
)
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def check_architecture(name: str, architecture: object) -> None:
    if not isinstance(architecture, str) or architecture not in _ARCHITECTURES:
        raise ModelError(
            f"{name} has the architecture {architecture!r}, which Forerun does not implement. "
            f"Choose a GGUF file with one of these: {', '.join(_ARCHITECTURES)}."
        )


def read_config(name: str, architecture: str, metadata: Fields, tensors: Mapping[str, GgufTensor]) -> _Config:
    file = _File(name, architecture, metadata, tensors)
    return _llama(file) | _ARCHITECTURES[architecture](file)


def read_generation_config(metadata: Fields) -> _Config:
    values = {field: metadata.get(f"general.sampling.{key}") for key, field in _SAMPLING.items()}
    values["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    return {field: value for field, value in values.items() if value is not None}


class _File:
    """The keys of one architecture, without their prefix, and what the tensors say."""

    def __init__(self, name: str, architecture: str, metadata: Fields, tensors: Mapping[str, GgufTensor]) -> None:
        prefix = f"{architecture}."
        own = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
        renamed = {usual: own[key] for key, usual in _OLLAMAS_KEYS.items() if key in own}
        self.keys = Fields(renamed | own, metadata.origin)
        self.name, self.architecture, self.tensors = name, architecture, tensors
        self.keys.allow_only("attention.causal", [True])
        metadata.allow_only("general.type", ["model"])
        metadata.allow_only("prism.hadamard.version", [None])
        self.blocks = self.keys.size("block_count", most=_MOST_LAYERS)
        self.layers = max(self.blocks - self.keys.integer("nextn_predict_layers", 0, least=0), 1)
        self.hidden_size, self.heads = self.keys.size("embedding_length"), self.keys.size("attention.head_count")
        self.head_dim = self.keys.size("attention.key_length", self.hidden_size // self.heads)
        self.experts = self.keys.integer("expert_count", 0, least=0)
        self.window = self.keys.integer("attention.sliding_window", 0, least=0) or None

    def each_layer(self, key: str, default: int = 0) -> list[int]:
        """A key that holds one number for all layers, or one for each."""
        values = self.keys.get(key, default)
        values = values if isinstance(values, list) else [values] * self.blocks
        if len(values) != self.blocks or not all(isinstance(value, int) for value in values):
            raise self.keys.invalid(key, f"a whole number, or one for each of {self.blocks} layers")
        return [int(value) for value in values[: self.layers]]

    def layer_types(self, period: int) -> list[str]:
        """By default, the last of every `period` layers has full attention."""
        key = "attention.sliding_window_pattern"
        if self.window is None:
            return [_FULL] * self.layers
        if isinstance(self.keys.get(key), list):
            return [_SLIDING if slides else _FULL for slides in self.each_layer(key)]
        period = self.keys.integer(key, period)
        return [_SLIDING if (index + 1) % period else _FULL for index in range(self.layers)]

    def has(self, *suffixes: str) -> bool:
        return any(name.endswith(suffixes) for name in self.tensors)

    def rows(self, tensor: str) -> int:
        if tensor not in self.tensors:
            raise ModelError(f"{self.name} lacks the tensor {tensor}. Download or convert the model again.")
        return self.tensors[tensor].shape[0]

    def divisors(self, tensor: str) -> list[float]:
        count, stored = self.rows(tensor), self.tensors[tensor]
        if stored.type != GGMLQuantizationType.F32 or len(stored.shape) > 1 or count > self.head_dim:
            raise ModelError(f"{tensor} in {self.name} is not one F32 number for each pair. Convert the model again.")
        return stored.map().view(np.float32).tolist()


def _llama(file: _File) -> _Config:
    """What all architectures share."""
    keys = file.keys
    experts = {
        "num_experts": file.experts,
        "num_experts_per_tok": keys.get("expert_used_count"),
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
    }
    return (experts if file.experts else {}) | {
        "dtype": _dtype(file),
        "vocab_size": file.rows("token_embd.weight"),
        "hidden_size": file.hidden_size,
        "num_hidden_layers": file.layers,
        "num_attention_heads": file.heads,
        "num_key_value_heads": max(file.each_layer("attention.head_count_kv", file.heads)),
        "head_dim": file.head_dim,
        "intermediate_size": file.each_layer("feed_forward_length")[0],
        "max_position_embeddings": keys.integer("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": file.has(".attn_output.bias"),
        "mlp_bias": file.has(".ffn_down.bias"),
        "rope_parameters": _rope(file),
    }


def _dtype(file: _File) -> str:
    """That of most of its float matrices. A quantized file gets float16, as llama.cpp's cache does."""
    sizes = dict.fromkeys(GGMLQuantizationType, 0)
    for tensor in file.tensors.values():
        sizes[tensor.type] += math.prod(tensor.shape)
    if sizes[GGMLQuantizationType.BF16] > sizes[GGMLQuantizationType.F16]:
        return "bfloat16"
    return "float32" if sizes[GGMLQuantizationType.F32] == sum(sizes.values()) else "float16"


def _rope(file: _File) -> _Config:
    keys = file.keys
    for key in filter(_ROPE_SETTING.match, keys.values):
        if not _KNOWN_ROPE_SETTING.fullmatch(key):
            keys.allow_only(key, [None])
    keys.allow_only("rope.scaling.type", ["none", "linear", "yarn", "longrope"])
    keys.allow_only("rope.scaling.yarn_ext_factor", [1])
    keys.allow_only("rope.scaling.yarn_log_multiplier", [0])
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))
    kind = keys.get("rope.scaling.type", "linear") if factor else "none"
    rope = {
        "rope_theta": _rope_base(file),
        "partial_rotary_factor": keys.integer("rope.dimension_count", file.head_dim) / file.head_dim,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length"),
    }
    if file.has("rope_freqs.weight", "rope_factors_long.weight"):
        # All that is left of Llama 3's and Gemma 4's scaling is a divisor for each frequency, which is LongRoPE's form.
        keys.allow_only("rope.scaling.factor", [0, 1])
        names = ["rope_freqs"] * 2 if file.has("rope_freqs.weight") else ["rope_factors_short", "rope_factors_long"]
        short, long = (file.divisors(f"{name}.weight") for name in names)
        gain = keys.number("rope.scaling.attn_factor", 1)
        return rope | {"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain}
    if kind == "yarn":
        rope |= {key: keys.get(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow", "truncate")}
        rope |= _yarn_gain(keys)
    else:
        keys.allow_only("rope.scaling.attn_factor", [1])
    return rope if kind == "none" else rope | {"rope_type": kind, "factor": factor}


def _rope_base(file: _File) -> float:
    """Only the first files of Llama and of Phi-3 leave the base to the architecture. GPT-2 turns nothing."""
    is_short_phi3 = file.architecture == "phi3" and file.keys.integer("context_length") <= _PHI3_UNSCALED_CONTEXT
    if file.keys.get("rope.freq_base") is None and not (is_short_phi3 or file.architecture in ("llama", "gpt2")):
        raise _lacks_rope_setting(file, "rope.freq_base")
    return file.keys.number("rope.freq_base", 10_000)


def _lacks_rope_setting(file: _File, key: str) -> ModelError:
    return ModelError(
        f"{file.name} lacks {file.architecture}.{key}, and a wrong guess would spoil its answers unnoticed. "
        "Choose a file that llama.cpp's converter wrote."
    )


def _yarn_gain(keys: Fields) -> _Config:
    """The converter writes two fields of a config under one key.

    `attention_factor` is the whole gain, which YaRN makes larger than 1. `attn_factor` multiplies YaRN's own gain, and
    configs use it to lower that.
    """
    either, multiplier = (keys.number(f"rope.scaling.{key}", 1) for key in ("yarn_attn_factor", "attn_factor"))
    return {"attention_factor" if either > 1 else "attn_factor": either * multiplier}


def _two_kinds_of_layer(file: _File, period: int, sliding_theta: float) -> _Config:
    """Sliding layers turn by frequencies of their own, which are never scaled."""
    sliding = {"rope_theta": file.keys.number("rope.freq_base_swa", sliding_theta)}
    return {
        "sliding_window": file.window,
        "layer_types": file.layer_types(period),
        "rope_parameters": {_FULL: _rope(file), _SLIDING: sliding},
    }


def _llama_or_mixtral(file: _File) -> _Config:
    """Mistral is written as Llama, without its window."""
    return {"model_type": "mixtral" if file.experts else "llama"}


def _gpt2(file: _File) -> _Config:
    return {
        "model_type": "gpt2",
        "n_embd": file.hidden_size,
        "n_head": file.heads,
        "n_layer": file.layers,
        "n_inner": file.keys.get("feed_forward_length"),
        "n_positions": file.rows("position_embd.weight"),
        "layer_norm_epsilon": file.keys.get("attention.layer_norm_epsilon"),
    }


def _smollm3(file: _File) -> _Config:
    marks = file.each_layer("attention.rope_pattern") if file.keys.get("attention.rope_pattern") else None
    return {"model_type": "smollm3", "no_rope_layers": marks}


def _olmo(file: _File) -> _Config:
    if file.window is None:
        return {"model_type": "olmo2"}
    return {"model_type": "olmo3"} | _two_kinds_of_layer(file, 4, _rope(file)["rope_theta"])


def _granite(file: _File) -> _Config:
    keys = file.keys
    keys.allow_only("rope.scaling.finetuned", [True])  # Granite's files switch rotation off with it
    return {
        "model_type": "granitemoe" if file.experts else "granite",
        "embedding_multiplier": keys.get("embedding_scale") or 1,
        "attention_multiplier": keys.get("attention.scale") or file.head_dim**-0.5,
        "residual_multiplier": keys.get("residual_scale") or 1,
        "logits_scaling": keys.get("logit_scale"),
        "shared_intermediate_size": keys.get("expert_shared_feed_forward_length"),
    }


def _phi3(file: _File) -> _Config:
    original = file.keys.get("rope.scaling.original_context_length")
    return {"model_type": "phi3", "sliding_window": file.window, "original_max_position_embeddings": original}


def _gemma3(file: _File) -> _Config:
    keys = file.keys
    is_ollamas_long_model = keys.get("rope.global.freq_base") and keys.get("context_length") >= _GEMMA3_SCALED_CONTEXT
    if is_ollamas_long_model and keys.get("rope.scaling.factor") is None:  # its converter has dropped the scaling
        raise _lacks_rope_setting(file, "rope.scaling.factor")
    # The file does not say how scores are scaled. Only the largest model differs, and llama.cpp knows it by its depth.
    scalar = file.hidden_size // file.heads if file.layers == _GEMMA3_27B_LAYERS else file.head_dim
    cap = keys.get("final_logit_softcapping") or None
    own = {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar, "final_logit_softcapping": cap}
    return own | _two_kinds_of_layer(file, 6, 10_000)


def _gemma4(file: _File) -> _Config:
    keys, config = file.keys, _gemma3(file)
    head_dims = {_FULL: file.head_dim, _SLIDING: keys.size("attention.key_length_swa")}
    keys.allow_only("rope.dimension_count_swa", [head_dims[_SLIDING]])
    layers = list(enumerate(zip(config["layer_types"], file.each_layer("attention.head_count_kv"), strict=True)))
    input_dim = keys.integer("embedding_length_per_layer_input", 0, least=0)
    full = [f"blk.{index}.attn_" for index, (kind, _) in layers if kind == _FULL]
    return config | {
        "model_type": "gemma4_text",
        "head_dim": head_dims[_SLIDING],
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads}
            for index, (kind, kv_heads) in layers
        },
        "attention_k_eq_v": any(file.has(f"{each}k.weight") and not file.has(f"{each}v.weight") for each in full),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers"),
        "use_double_wide_mlp": len(set(file.each_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": input_dim,
        "vocab_size_per_layer_input": file.rows("per_layer_token_embd.weight") if input_dim else 0,
        "enable_moe_block": bool(file.experts),
        "top_k_experts": keys.get("expert_used_count"),
    }


def _gpt_oss(file: _File) -> _Config:
    rope = _rope(file)
    return {
        "model_type": "gpt_oss",
        "intermediate_size": file.keys.get("expert_feed_forward_length"),
        "sliding_window": file.window,
        "layer_types": file.layer_types(2),
        "rope_parameters": rope | {"truncate": rope.get("truncate") or False},  # older files leave it out
    }


def _qwen3_5(file: _File) -> _Config:
    keys, value_heads = file.keys, file.keys.size("ssm.time_step_rank")
    recurrent = (f"blk.{index}.ssm_a" in file.tensors for index in range(file.layers))
    return {
        "model_type": "qwen3_5_moe_text" if file.experts else "qwen3_5_text",
        "layer_types": ["linear_attention" if each else _FULL for each in recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length"),
    }


def _lfm2(file: _File) -> _Config:
    file.keys.allow_only("attention.sliding_window", [0])
    return {
        "model_type": "lfm2",
        "layer_types": [_FULL if kv_heads else "conv" for kv_heads in file.each_layer("attention.head_count_kv")],
        "norm_eps": file.keys.get("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": file.keys.get("shortconv.l_cache"),
        "conv_bias": file.has(".shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


_ARCHITECTURES: dict[str, Callable[[_File], _Config]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "llama": _llama_or_mixtral,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen2": lambda _: {"model_type": "qwen2"},
    "qwen3": lambda _: {"model_type": "qwen3"},
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "qwen3moe": lambda _: {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "smollm3": _smollm3,
}
"""What each adds to Llama's config, or changes in it."""
