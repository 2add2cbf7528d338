"""LFM2: most layers mix tokens with a short gated convolution, and the rest with attention."""

import math
from typing import Any, ClassVar

from forerun.config.model_fields import MOST_WIDTH, Fields
from forerun.families.base import MOST_CONV_WIDTH
from forerun.families.gguf import Blob, Gguf, Holds, Key, LayerTypes, Rows
from forerun.families.layer_types import FULL, layer_types
from forerun.families.llama import Llama
from forerun.ops.recording import Value, Weights

CONV = "conv"
_MULTIPLIER = "block_ffn_dim_multiplier"


class Lfm2(Llama):
    architectures: ClassVar[tuple[str, ...]] = ("Lfm2ForCausalLM", "Lfm2VlForConditionalGeneration")
    defaults: ClassVar[dict[str, Any]] = {
        _MULTIPLIER: 1.0,
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
    }
    attention_output = "out_proj"
    gguf = Gguf(
        ("lfm2",),
        {
            "layer_types": LayerTypes({"shortconv.conv.weight": CONV}),
            "norm_eps": Key("attention.layer_norm_rms_epsilon"),
            "conv_L_cache": Key("shortconv.l_cache"),
            "conv_bias": Holds("shortconv.conv.bias"),
            "block_auto_adjust_ff_dim": False,
        },
        only={"attention.sliding_window": [0]},
        ollama=Blob(
            tensors={"output_norm.weight": "token_embd_norm.weight"},
            mended={"feed_forward_length": Rows("blk.0.ffn_gate.weight")},
            tokenizer={"ggml.pre": "lfm2"},
        ),
    )

    def read(self, config: Fields) -> None:
        super().read(config)
        self.eps = config.number("norm_eps", 1e-5)
        self.tied = config.flag("tie_embedding", config.flag("tie_word_embeddings", True))
        self.conv_width = config.size("conv_L_cache", 3, least=2, most=MOST_CONV_WIDTH)
        self.conv_bias = config.flag("conv_bias")

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        return False, False, False

    def read_layer_types(self, config: Fields) -> list[str]:
        attending = config.integers("full_attn_idxs", list(range(self.layers)))
        return layer_types(config, [FULL if index in attending else CONV for index in range(self.layers)], CONV)

    def read_mlp(self, config: Fields) -> None:
        config.allow_only("block_use_swiglu", [True])
        width = config.size("intermediate_size" if config.get("block_ff_dim") is None else "block_ff_dim", least=2)
        if config.flag("block_auto_adjust_ff_dim", True):
            width = 2 * width // 3
            if config.get(_MULTIPLIER) is not None:
                multiple, scaled = config.size("block_multiple_of", 256), config.number(_MULTIPLIER) * width
                if not 1 <= scaled <= MOST_WIDTH:
                    raise config.invalid(_MULTIPLIER, f"such that the MLP's width is from 1 to {MOST_WIDTH:,}")
                width = multiple * math.ceil(int(scaled) / multiple)
        self.intermediate_size = width

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        x += self.operator(weights, self.norm(weights, x, "operator_norm"), index)
        return x + self.mlp(weights, self.norm(weights, x, "ffn_norm"), index)

    def operator(self, layer: Weights, x: Value, index: int) -> Value:
        convolves = self.layer_types[index] == CONV
        return self.short_convolution(layer["conv"], x) if convolves else self.attention(layer, x, index)

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        return layer["feed_forward"].mlp(x, self.intermediate_size, "swiglu", modules=("w1", "w3", "w2"))

    def short_convolution(self, weights: Weights, x: Value) -> Value:
        own = weights.rank.share(self.hidden_size)
        before, after, x = weights.linear(x, "in_proj", own + own + own, self.conv_bias).split(own, own, own)
        y = after * weights.convolve(before * x, "conv", self.conv_width, self.conv_bias)
        return weights.linear(y, "out_proj", self.hidden_size, self.conv_bias)

    def norm_heads(self, weights: Weights, q: Value, k: Value) -> tuple[Value, Value]:
        return self.norm(weights, q, "q_layernorm", self.head_dim), self.norm(weights, k, "k_layernorm", self.head_dim)

    def logits(self, weights: Weights, x: Value) -> Value:
        """`embedding_norm` comes last, despite its name."""
        return weights.logits(self.norm(weights, x, "model.embedding_norm"), "lm_head", self.vocab_size, self.tied)
