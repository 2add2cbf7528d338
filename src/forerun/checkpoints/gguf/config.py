"""The config that transformers would have for the model in a GGUF file.

transformers' own conversion lacks several of our families, and drops the rotary scaling that a file keeps in tensors.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from forerun.checkpoints.gguf.blobs import RENAMED
from forerun.checkpoints.gguf.drafters import DRAFTERS, drafter_config
from forerun.checkpoints.gguf.header import GgufTensor
from forerun.checkpoints.gguf.names import alternatives
from forerun.config.model_fields import Fields
from forerun.errors import ModelError
from forerun.families import FAMILIES
from forerun.families.base import MOST_LAYERS
from forerun.families.gguf import (
    Blob,
    Common,
    Gguf,
    Holders,
    Holds,
    Inputs,
    Key,
    Known,
    LayerTypes,
    PerLayer,
    Rope,
    Rows,
    Varies,
)
from forerun.families.layer_types import FULL, SLIDING

_Config = dict[str, Any]
_DECLARED = {name: family.gguf for name, family in FAMILIES.items() if "gguf" in vars(family)} | DRAFTERS
_ROPE_SETTING = re.compile(r"rope\..*(freq_base|theta|scal)")
_KNOWN_ROPE_SETTING = re.compile(
    r"rope\.(freq_base|freq_base_swa|scale_linear|scaling\.(type|factor|attn_factor|finetuned"
    r"|mscale|original_context_length|yarn_(attn_factor|ext_factor|log_multiplier|beta_fast|beta_slow|truncate)))"
)
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def check_architecture(name: str, architecture: object) -> None:
    known = sorted({each for declared in _DECLARED.values() for each in declared.architectures})
    if not isinstance(architecture, str) or architecture not in (*known, *RENAMED):
        raise ModelError(
            f"{name} has the architecture {architecture!r}, which Forerun does not implement. "
            f"Choose a GGUF file with one of these: {', '.join(known)}."
        )


def read_config(
    name: str, architecture: str, metadata: Fields, tensors: Mapping[str, GgufTensor], blob: Blob
) -> _Config:
    """Its `model_type` is the name of a family, or of a kind of drafter."""
    family = _family_of(architecture, metadata)
    file = _File(name, architecture, _DECLARED[family], metadata, tensors, blob)
    config = file.resolve({"model_type": family, **_shared_fields(file), **_DECLARED[family].fields})
    return drafter_config(config, file.keys, metadata, tensors) if family in DRAFTERS else config


def _family_of(architecture: str, metadata: Fields) -> str:
    marks = {name: each.marked_by for name, each in _DECLARED.items() if architecture in each.architectures}
    marked = [name for name, key in marks.items() if key and metadata.get(f"{architecture}.{key}")]
    return (marked or [name for name, key in marks.items() if key is None])[0]


def read_generation_config(metadata: Fields) -> _Config:
    values = {field: metadata.get(f"general.sampling.{key}") for key, field in _SAMPLING.items()}
    values["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    return {field: value for field, value in values.items() if value is not None}


class _File:
    """The keys of one architecture, without their prefix, and what the tensors say."""

    def __init__(
        self,
        name: str,
        architecture: str,
        declared: Gguf,
        metadata: Fields,
        tensors: Mapping[str, GgufTensor],
        blob: Blob,
    ) -> None:
        metadata.allow_only("general.type", ["model"])
        metadata.allow_only("prism.hadamard.version", [None])
        prefix = f"{architecture}."
        own = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
        self.keys = keys = Fields(own, metadata.origin)
        self.name, self.architecture, self.tensors = name, architecture, tensors
        self.blocks = keys.size("block_count", most=MOST_LAYERS)
        self.layers = max(self.blocks - keys.integer("nextn_predict_layers", 0, least=0), 0) or self.blocks
        tokens = metadata.get("tokenizer.ggml.tokens")
        borrows_table = isinstance(tokens, list) and "token_embd.weight" not in tensors  # as a drafter may
        self.vocab_size = len(tokens) if borrows_table else self.rows("token_embd.weight")
        self.hidden_size, self.heads = keys.size("embedding_length"), keys.size("attention.head_count")
        self.head_dim = keys.size("attention.key_length", self.hidden_size // self.heads)
        keys.values["attention.key_length"] = self.head_dim
        self.window = keys.integer("attention.sliding_window", 0, least=0) or None
        self._complete(blob)
        for key, value in declared.assumed.items():
            if keys.get(key, 0) == 0 and keys.get(key) is not False:
                keys.values[key] = self.resolve(value)
        shared = {"attention.causal": [True], "ssm.v_head_reordered": [declared.tiled_value_heads]}
        for key, values in {**shared, **declared.only}.items():
            keys.allow_only(key, [self.resolve(value) for value in values])
        self._layer_types = declared.fields.get("layer_types", LayerTypes())

    def _complete(self, blob: Blob) -> None:
        lacking = {key: value for key, value in blob.known.items() if not self.keys.get(key)}
        values = self.resolve(lacking | dict(blob.mended))
        self.keys.values.update({key: value for key, value in values.items() if value is not None})

    def resolve(self, value: Any) -> Any:
        """What a value of a family's `Gguf` is for this file."""
        match value:
            case dict():
                return {field: self.resolve(each) for field, each in value.items()}
            case Key(name) if name not in self.keys.values:
                raise self.lacks(name)
            case Key(name, per):
                return self.keys.size(name) // self.keys.size(per) if per else self.keys.get(name)
            case Known(key, table, otherwise):
                return self.resolve(table.get(self.keys.integer(key, least=0), otherwise))
            case Varies(key):
                return len(set(self.each_layer(key))) > 1
            case Common(key, otherwise):
                if len(distinct := set(self.keys.integers(key, [])) - {0}) > 1:
                    raise self.keys.invalid(key, "the same in all the layers that have it")
                return distinct.pop() if distinct else self.resolve(otherwise)
            case Holders(tensor):
                return [index + 1 for index in range(self.layers) if self.holds(index, tensor)]
            case Inputs(tensor):
                return next(
                    (self.tensors[f"blk.{n - 1}.{tensor}"].shape[-1] for n in self.resolve(Holders(tensor))), None
                )
            case Holds(tensor, without):
                return any(self.holds(index, tensor) and not self.holds(index, without) for index in range(self.layers))
            case Rows(tensor):
                return self.rows(tensor) if tensor in self.tensors else None
            case LayerTypes(marks, period):
                return [self._marked(index, marks) or each for index, each in enumerate(self._attention_types(period))]
            case PerLayer(keys):
                values = {field: self._by_layer_type(key) for field, key in keys.items()}
                return {str(index): {field: values[field][index] for field in keys} for index in range(self.layers)}
            case Rope(own):
                return _rope(self) | self.resolve(own)
        return value

    def each_layer(self, key: str, default: int = 0) -> list[int]:
        """A key that holds one number for all layers, or one for each."""
        values = self.keys.get(key, default)
        values = values if isinstance(values, list) else [values] * self.blocks
        if len(values) != self.blocks or not all(isinstance(value, int) for value in values):
            raise self.keys.invalid(key, f"a whole number, or one for each of {self.blocks} layers")
        return [int(value) for value in values[: self.layers]]

    def holds(self, layer: int, tensors: str | tuple[str, ...] | None) -> bool:
        return any(f"blk.{layer}.{name}" in self.tensors for name in alternatives(tensors))

    def rows(self, tensor: str) -> int:
        if tensor not in self.tensors:
            raise ModelError(f"{self.name} lacks the tensor {tensor}. Download or convert the model again.")
        return self.tensors[tensor].shape[-2:][0]

    def divisors(self, tensor: str) -> list[float]:
        count, stored = self.rows(tensor), self.tensors[tensor]
        if stored.type != GGMLQuantizationType.F32 or len(stored.shape) > 1 or count > self.head_dim:
            raise ModelError(f"{tensor} in {self.name} is not one F32 number for each pair. Convert the model again.")
        return stored.map().view(np.float32).tolist()

    def lacks(self, key: str) -> ModelError:
        return ModelError(
            f"{self.name} lacks {self.architecture}.{key}, and a wrong guess would spoil its answers unnoticed. "
            "Choose a file that llama.cpp's converter wrote."
        )

    def _marked(self, layer: int, marks: Mapping[str, str]) -> str | None:
        return next((layer_type for tensor, layer_type in marks.items() if self.holds(layer, tensor)), None)

    def _attention_types(self, period: int) -> list[str]:
        key = "attention.sliding_window_pattern"
        if self.window is None:
            return [FULL] * self.layers
        if isinstance(self.keys.get(key), list):
            return [SLIDING if slides else FULL for slides in self.each_layer(key)]
        period = self.keys.integer(key, period)
        return [SLIDING if (index + 1) % period else FULL for index in range(self.layers)]

    def _by_layer_type(self, key: str) -> list[int]:
        full, sliding = self.each_layer(key), self.each_layer(f"{key}_swa")
        types = self.resolve(self._layer_types)
        return [(each == SLIDING and sliding[index]) or full[index] for index, each in enumerate(types)]


def _shared_fields(file: _File) -> _Config:
    """What the configs of all architectures have, unless a family says otherwise."""
    keys = file.keys
    experts = {
        "num_experts": keys.integer("expert_count", 0, least=0),
        "num_experts_per_tok": Key("expert_used_count"),
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
    }
    return (experts if experts["num_experts"] else {}) | {
        "dtype": _dtype(file),
        "vocab_size": file.vocab_size,
        "hidden_size": file.hidden_size,
        "num_hidden_layers": file.layers,
        "num_attention_heads": file.heads,
        "num_key_value_heads": max(file.each_layer("attention.head_count_kv", file.heads)),
        "head_dim": file.head_dim,
        "intermediate_size": next(filter(None, file.each_layer("feed_forward_length")), None),
        "max_position_embeddings": keys.integer("context_length"),
        "sliding_window": file.window,
        "rms_norm_eps": Key("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": Holds("attn_output.bias"),
        "mlp_bias": Holds("ffn_down.bias"),
        "rope_parameters": Rope(),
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
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))
    if keys.get("rope.freq_base") is None:
        raise file.lacks("rope.freq_base")
    if factor is None and keys.get("rope.scaling.type") == "yarn":
        raise file.lacks("rope.scaling.factor")
    kind = keys.get("rope.scaling.type", "linear") if factor else "none"
    rope = {
        "rope_theta": keys.number("rope.freq_base"),
        "partial_rotary_factor": keys.integer("rope.dimension_count", file.head_dim) / file.head_dim,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length"),
    }
    if file.tensors.keys() & {"rope_freqs.weight", "rope_factors_long.weight"}:
        # All that is left of Llama 3's and Gemma 4's scaling is a divisor for each frequency, which is LongRoPE's form.
        keys.allow_only("rope.scaling.factor", [0, 1])
        names = ["freqs"] * 2 if "rope_freqs.weight" in file.tensors else ["factors_short", "factors_long"]
        short, long = (file.divisors(f"rope_{name}.weight") for name in names)
        gain = keys.number("rope.scaling.attn_factor", 1)
        return rope | {"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain}
    if kind == "yarn":
        rope |= {key: keys.get(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow", "truncate")}
        rope |= _yarn_gain(keys) | {"mscale": keys.get("rope.scaling.mscale", 1)}
        rope |= {"mscale_all_dim": keys.get("rope.scaling.yarn_log_multiplier")}
    else:
        keys.allow_only("rope.scaling.attn_factor", [1])
    return rope if kind == "none" else rope | {"rope_type": kind, "factor": factor}


def _yarn_gain(keys: Fields) -> _Config:
    """The converter writes two fields of a config under one key.

    `attention_factor` is the whole gain, which YaRN makes larger than 1. `attn_factor` multiplies YaRN's own gain, and
    configs use it to lower that.
    """
    either, multiplier = (keys.number(f"rope.scaling.{key}", 1) for key in ("yarn_attn_factor", "attn_factor"))
    return {"attention_factor" if either > 1 else "attn_factor": either * multiplier}
