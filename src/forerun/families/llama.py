"""Llama 2 and 3, SmolLM and their kin. Other families subclass this one and change a few lines."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.base import Family
from forerun.families.rotary import read_rotary
from forerun.ops.recording import Value, Weights


class Llama(Family):
    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM", "LLaMAForCausalLM")
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}

    def read(self, config: Fields) -> None:
        config.allow_only("hidden_act", ["silu", "swish"])
        self.vocab_size, self.hidden_size = config.integer("vocab_size"), config.integer("hidden_size")
        self.layers, self.intermediate_size = config.integer("num_hidden_layers"), config.integer("intermediate_size")
        self.heads = config.integer("num_attention_heads")
        self.kv_heads = config.integer("num_key_value_heads", self.heads)
        self.head_dim = config.integer("head_dim", self.hidden_size // self.heads)
        if self.heads % self.kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({self.heads})")
        if self.head_dim % 2:
            raise config.invalid("head_dim", "even")
        self.rotary, self.context = read_rotary(config, self.head_dim, config.integer("max_position_embeddings"))
        self.scale = self.head_dim**-0.5
        self.tied = config.flag("tie_word_embeddings")
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.qkv_bias, self.out_bias, self.mlp_bias = self.read_biases(config)
        self.windows = self.read_windows(config)

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        """Whether there is a bias on the queries, keys and values; on attention's output; in the MLP."""
        return config.flag("attention_bias"), config.flag("attention_bias"), config.flag("mlp_bias")

    def read_windows(self, config: Fields) -> list[int | None]:
        """Each layer's sliding window."""
        return [None] * self.layers

    def forward(self, weights: Weights) -> Value:
        model = weights["model"]
        x = self.embed(model).tap()
        for index in range(self.layers):
            x = self.layer(model[f"layers.{index}"], x, index).tap()
        return weights.logits(model.norm(x, "norm", self.eps), "lm_head", self.vocab_size, self.tied)

    def embed(self, model: Weights) -> Value:
        return model.embed("embed_tokens", self.vocab_size, self.hidden_size)

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        x += self.attention(weights["self_attn"], weights.norm(x, "input_layernorm", self.eps), index)
        return x + self.mlp(weights, weights.norm(x, "post_attention_layernorm", self.eps), index)

    def attention(self, weights: Weights, x: Value, index: int) -> Value:
        queries, keys = weights.rank.heads(self.heads, self.kv_heads, self.head_dim)
        q, k, v = weights.project(x, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, self.qkv_bias)
        q, k = self.place(weights, q, "q", index), self.place(weights, k, "k", index)
        attended = weights.attend(q, weights.store(k, v, self.head_dim, self.windows[index]), self.scale)
        return weights.linear(attended, "o_proj", self.hidden_size, self.out_bias)

    def place(self, weights: Weights, heads: Value, name: str, index: int) -> Value:
        """Give the queries (`name` is "q") or the keys ("k") their positions."""
        return heads.rotate(self.rotary, self.head_dim)

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        return layer["mlp"].mlp(x, self.intermediate_size, "swiglu", self.mlp_bias)


def sliding_windows(config: Fields, layers: int, first: int = 0) -> list[int | None]:
    """`sliding_window` for the layers that `layer_types` marks, or without that list for those from `first` on."""
    window = None if config.get("sliding_window") is None else config.integer("sliding_window")
    full, sliding = "full_attention", "sliding_attention"
    kinds = config.get("layer_types", [sliding if index >= first else full for index in range(layers)])
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (full, sliding) for kind in kinds):
        raise config.invalid("layer_types", f"a list with {full} or {sliding} for each of {layers} layers")
    return [window if kind == sliding else None for kind in kinds]
