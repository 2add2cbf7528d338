"""Qwen4 with experts, as Qwen3.8-Flash-Next is. Some layers first add embeddings of the text's last few tokens."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.base import MOST_CONV_WIDTH, MOST_HEADS
from forerun.families.gguf import Common, Holders, Inputs, Key, Known
from forerun.families.layer_types import LINEAR
from forerun.families.qwen3_5_moe import Qwen35Moe
from forerun.families.qwen4 import Qwen4
from forerun.ops.recording import Value, Weights, join

_LONGEST_NGRAM = 8
_HASH_KEYS = ("layer_multipliers", "head_vocab_sizes", "head_offsets")
_MIXERS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "model.hyper_connection_mixer": "output_hc",
}
_MIXER_PARTS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_GGUF_MODULES = {
    **{f"{mixer}.{part}": f"{_MIXERS[mixer]}_{_MIXER_PARTS[part]}" for mixer in _MIXERS for part in _MIXER_PARTS},
    **{f"self_attn.indexer.{side}_proj": f"indexer.{side}_proj" for side in "qk"},
    **{f"self_attn.indexer.{side}_layernorm": f"indexer.{side}_norm" for side in "qk"},
    **{f"ple.{name}_proj": f"ple_{name}" for name in ("key", "value")},
    **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}


class Qwen4Moe(Qwen4, Qwen35Moe):
    architectures = ("Qwen4MoeForCausalLM", "Qwen4MoeForConditionalGeneration")
    defaults: ClassVar[dict[str, Any]] = Qwen4.defaults | {
        "indexer_n_heads": 4,
        "moe_intermediate_size": 512,
        "num_experts": 512,
        "num_experts_per_tok": 10,
    }

    def read(self, config: Fields) -> None:
        super().read(config)
        self.ngram_layers = {number - 1 for number in config.integers("ple_layer_ids", [])}
        if not self.ngram_layers <= {index for index, each in enumerate(self.layer_types) if each == LINEAR}:
            raise config.invalid("ple_layer_ids", f"a list of layers with {LINEAR}, counted from 1")
        if self.ngram_layers:
            self.read_ngrams(config)

    def read_ngrams(self, config: Fields) -> None:
        """The constants of the hashes, which transformers draws from `seed`, are read from the checkpoint."""
        self.ngram_length = config.size("ngram_size", 3, least=2, most=_LONGEST_NGRAM)
        self.ngram_heads = config.size("heads_per_ngram", 8, most=MOST_HEADS)
        self.ngram_width = config.size("ple_embed_dim", self.hidden_size)
        if self.ngram_width % (count := (self.ngram_length - 1) * self.ngram_heads):
            raise config.invalid("ple_embed_dim", f"a multiple of the number of n-gram heads ({count})")
        most = (MOST_CONV_WIDTH - 1) // self.ngram_length + 1
        self.ngram_conv_width = config.size("ple_conv_kernel_size", 4, least=2, most=most)
        ends = config.get("eos_token_id")
        self.end_token = ends[0] if isinstance(ends, list) and ends else ends
        if type(self.end_token) is not int or not 0 <= self.end_token < self.vocab_size:
            raise config.invalid("eos_token_id", "the token that ends an n-gram")

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        if index in self.ngram_layers:
            x += self.ngram_features(weights["ple"], x)
        return super().layer(weights, x, index)

    def ngram_features(self, weights: Weights, x: Value) -> Value:
        """The n-grams give one value, and each stream takes as much of it as the stream agrees with their key."""
        length, hidden = self.ngram_length, self.hidden_size
        ngrams = weights.embed_ngrams("ple_embedding", length, self.ngram_heads, self.ngram_width, self.end_token)
        key, value = weights.project(ngrams, {"key_proj": x.span, "value_proj": hidden})
        keys = self.split_streams(self.norm_streams(weights, key, "norm_key"))
        queries = self.split_streams(self.norm_streams(weights, x, "norm_query"))
        agreement = join([query.dot(key, hidden**-0.5) for query, key in zip(queries, keys, strict=True)])
        gated = join([value] * self.streams) * agreement.apply("signed_sqrt").apply("sigmoid")
        normed = self.norm_streams(weights, gated, "norm_conv")
        return gated + weights.convolve(normed, "conv1d", self.ngram_conv_width, dilation=length).apply("silu")


class Qwen4Exp(Qwen4Moe):
    """The type under which Qwen3.8-Flash-Next was published. Its indexer's sizes have no defaults."""

    architectures = ("Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration")
    defaults: ClassVar[dict[str, Any]] = {key: each for key, each in Qwen4Moe.defaults.items() if "indexer" not in key}
    gguf = Qwen35Moe.gguf.variant(
        "qwen4exp",
        fields={
            "output_gate_type": "sigmoid",  # a file does not say, and llama.cpp knows no other
            "hc_count": Key("hyper_connection.count"),
            "hc_lowrank": Key("hyper_connection.low_rank"),
            "indexer_n_heads": Key("attention.indexer.head_count"),
            "indexer_head_dim": Key("attention.indexer.key_length"),
            "indexer_budget": Key("attention.indexer.top_k"),
            # Under newer releases of transformers, the converter writes 0 for all but the multi-token module.
            "indexer_compress_ratio": Common("attention.compress_ratios", Known("block_count", {48: 4})),
            "ple_layer_ids": Holders("ple_key.weight"),
            "ple_embed_dim": Inputs("ple_key.weight"),
            "ple_conv_kernel_size": Key("ple.conv_kernel"),
            "ngram_size": Key("ple.ngram_size"),
            "heads_per_ngram": Key("ple.heads_per_ngram"),
            "eos_token_id": Key("ple.eos_token_id"),
            "ngram_hashes": {name: Key(f"ple.{name}") for name in _HASH_KEYS},
        },
        tensors={f"{module}.weight": f"{name}.weight" for module, name in _GGUF_MODULES.items()},
        named_as="qwen35moe",
        plus_one=(*Qwen35Moe.gguf.plus_one, r"\.ple\.norm_"),
    )
