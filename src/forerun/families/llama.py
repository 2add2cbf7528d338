"""Llama 2 and 3, SmolLM and their kin. Other families subclass this one and change a few lines."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.base import MOST_HEAD_DIM, MOST_HEADS, MOST_LAYERS, Family
from forerun.families.gguf import Gguf
from forerun.families.layer_types import FULL, SLIDING
from forerun.families.rotary import read_context, read_rotary
from forerun.ops.recording import Rotary, Value, Weights


class Llama(Family):
    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM", "LLaMAForCausalLM")
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}
    norm_offset: ClassVar[float] = 0.0
    """What its norms add to their weights."""
    attention_module: ClassVar[str] = "self_attn"
    attention_output: ClassVar[str] = "o_proj"
    gguf = Gguf(("llama",), assumed={"rope.freq_base": 10_000}, paired_heads=True)

    def read(self, config: Fields) -> None:
        self.vocab_size, self.hidden_size = config.size("vocab_size"), config.size("hidden_size")
        self.layers = config.size("num_hidden_layers", most=MOST_LAYERS)
        self.heads = config.size("num_attention_heads", most=MOST_HEADS)
        self.kv_heads, self.head_dim = self.read_heads(config)
        self.context = read_context(config)
        self.scale = self.head_dim**-0.5
        self.tied = config.flag("tie_word_embeddings")
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.qkv_bias, self.out_bias, self.mlp_bias = self.read_biases(config)
        self.layer_types = self.read_layer_types(config)
        self.windows = [self.read_window(config) if each == SLIDING else None for each in self.layer_types]
        self.rotaries = [self.read_rotary(config, index) for index in range(self.layers)]
        self.read_mlp(config)

    def read_heads(self, config: Fields) -> tuple[int, int]:
        """The number of key heads, and the width of every head."""
        kv_heads = config.integer("num_key_value_heads", self.heads)
        head_dim = config.size("head_dim", self.hidden_size // self.heads, most=MOST_HEAD_DIM)
        if self.heads % kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({self.heads})")
        if head_dim % 2:
            raise config.invalid("head_dim", "even")
        return kv_heads, head_dim

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        """Whether there is a bias on the queries, keys and values; on attention's output; in the MLP."""
        return config.flag("attention_bias"), config.flag("attention_bias"), config.flag("mlp_bias")

    def read_layer_types(self, config: Fields) -> list[str]:
        return [FULL] * self.layers

    def read_window(self, config: Fields) -> int | None:
        window = config.integer("sliding_window", self.context)
        return window if window < self.context else None

    def read_rotary(self, config: Fields, index: int) -> Rotary | None:
        return read_rotary(config, self.head_dim)

    def read_mlp(self, config: Fields) -> None:
        config.allow_only("hidden_act", ["silu", "swish"])
        self.intermediate_size = config.size("intermediate_size")

    def forward(self, weights: Weights) -> Value:
        model = weights["model"]
        x = self.embed(model).tap()
        for index in range(self.layers):
            x = self.layer(model[f"layers.{index}"], x, index).tap()
        return self.logits(weights, x)

    def embed(self, model: Weights) -> Value:
        return model.embed("embed_tokens", self.vocab_size, self.hidden_size)

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        x += self.attention(weights, self.norm(weights, x, "input_layernorm"), index)
        return x + self.mlp(weights, self.norm(weights, x, "post_attention_layernorm"), index)

    def attention(self, layer: Weights, x: Value, index: int) -> Value:
        weights = layer[self.attention_module]
        queries, keys = weights.rank.heads(self.heads, self.kv_heads, self.head_dim)
        q, k, v = weights.project(x, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, self.qkv_bias)
        attended = self.attend(weights, q, k, v, index)
        return weights.linear(attended, self.attention_output, self.hidden_size, self.out_bias)

    def attend(self, weights: Weights, q: Value, k: Value, v: Value, index: int, sinks: str | None = None) -> Value:
        q, k = (heads.rotate(self.rotaries[index], self.head_dim) for heads in self.norm_heads(weights, q, k))
        return weights.attend(q, weights.store(k, v, self.head_dim, self.windows[index]), self.scale, sinks)

    def norm_heads(self, weights: Weights, q: Value, k: Value) -> tuple[Value, Value]:
        return q, k

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        return layer["mlp"].mlp(x, self.intermediate_size, "swiglu", self.mlp_bias)

    def logits(self, weights: Weights, x: Value) -> Value:
        return weights.logits(self.norm(weights, x, "model.norm"), "lm_head", self.vocab_size, self.tied)

    def norm(self, weights: Weights, x: Value, module: str, head_dim: int | None = None) -> Value:
        return weights.norm(x, module, self.eps, head_dim, self.norm_offset)
