"""Qwen4: Qwen3.5's branches on several residual streams, with attention over the keys that an indexer selects."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.base import MOST_HEAD_DIM, MOST_HEADS
from forerun.families.layer_types import FULL, LINEAR
from forerun.families.qwen3_5 import Qwen35
from forerun.ops.recording import Selection, Value, Weights, join

INDEXED = (FULL, "indexed_attention", "qwen_sparse_attention")
"""What the published configs, and releases of transformers, call a layer with an indexer."""
_MOST_STREAMS = 64
_MOST_BUDGET = 65_536


class Qwen4(Qwen35):
    architectures = ("Qwen4ForCausalLM", "Qwen4ForConditionalGeneration")
    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "indexer_head_dim": 256,
        "indexer_n_heads": 16,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 2,
    }
    output_gates = ("silu", "sigmoid")

    def read(self, config: Fields) -> None:
        super().read(config)
        self.streams = config.size("hc_count", 4, least=2, most=_MOST_STREAMS)
        self.mixer_rank = config.size("hc_lowrank", 320)
        config.allow_only("indexer_kv_heads", [1])
        self.index_heads = config.size("indexer_n_heads", most=MOST_HEADS)
        self.index_dim = config.size("indexer_head_dim", most=MOST_HEAD_DIM)
        self.budget = config.size("indexer_budget", most=_MOST_BUDGET)
        self.group = config.integer("indexer_compress_ratio")
        if self.budget % self.group:
            raise config.invalid("indexer_budget", f"a multiple of indexer_compress_ratio ({self.group})")
        turned = 2 * len(self.rotaries[0].frequencies) if self.rotaries[0] else 0
        if self.index_dim % 2 or self.index_dim < turned:
            raise config.invalid("indexer_head_dim", f"even, and at least the {turned} elements that RoPE turns")

    def read_layer_types(self, config: Fields) -> list[str]:
        if isinstance(types := config.get("layer_types"), list):
            types = [FULL if each in INDEXED else each for each in types]
        return super().read_layer_types(replace(config, values=config.values | {"layer_types": types}))

    def embed(self, model: Weights) -> Value:
        return join([super().embed(model)] * self.streams)

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        x = self.connect(weights["attn_hyper_connection"], x, lambda mixed: self.attention(weights, mixed, index))
        return self.connect(weights["mlp_hyper_connection"], x, lambda mixed: self.mlp(weights, mixed, index))

    def logits(self, weights: Weights, x: Value) -> Value:
        (mixed,) = self.mix(weights["model.hyper_connection_mixer"], x)
        return weights.logits(mixed, "lm_head", self.vocab_size, self.tied)

    def connect(self, weights: Weights, x: Value, branch: Callable[[Value], Value]) -> Value:
        """A hyper-connection: the branch reads a mix of the streams, and each stream takes its own share of it."""
        mixed, shares = self.mix(weights, x, block_inject_weight=self.streams)
        return x + join([branch(mixed)] * self.streams) * shares.apply("sigmoid", 2)

    def mix(self, weights: Weights, x: Value, **others: int) -> list[Value]:
        """The mean of the normed streams under a low-rank gate, and then what other modules make of those streams."""
        normed, modules = self.norm_streams(weights, x, "hc_norm"), {"input_mix_weight_down": self.mixer_rank, **others}
        low, *rest = (each * (1 / self.streams) for each in weights.project(normed, modules, precise=True))
        gate = weights.linear(low.apply("silu"), "input_mix_weight_up", x.span).apply("sigmoid", 1 / self.streams)
        first, *later = self.split_streams(gate * normed)
        return [sum(later, first), *rest]

    def norm_streams(self, weights: Weights, x: Value, module: str) -> Value:
        normed = weights.norm(x, None, self.eps, self.hidden_size)
        return weights.scale(normed, f"{module}.weight", x.span, offset=self.norm_offset)

    def split_streams(self, x: Value) -> list[Value]:
        return x.split(*[self.hidden_size] * self.streams)

    def attention(self, layer: Weights, x: Value, index: int) -> Value:
        if self.layer_types[index] == LINEAR:
            return self.delta_net(layer["linear_attn"], x)
        weights, rotary = layer["self_attn"], self.rotaries[index]
        queries, keys = weights.rank.heads(self.heads, self.kv_heads, self.head_dim)
        modules = {"q_proj": queries.twice(self.head_dim), "k_proj": keys, "v_proj": keys}
        gated, k, v = weights.project(x, modules, self.qkv_bias)
        q, gate = gated.split(queries, queries)
        q, k = (heads.rotate(rotary, self.head_dim) for heads in self.norm_heads(weights, q, k))
        stored = weights.store(k, v, self.head_dim)
        attended = weights.attend(q, stored, self.scale, selection=self.indexer(weights["indexer"], x, index))
        return weights.linear(attended * gate.apply("sigmoid"), "o_proj", self.hidden_size, self.out_bias)

    def indexer(self, weights: Weights, x: Value, index: int) -> Selection:
        """A group's key is the mean of its tokens' keys. Every token stores that of the group which it would end."""
        dim, rotary = self.index_dim, self.rotaries[index]
        q, k = weights.project(x, {"q_proj": self.index_heads * dim, "k_proj": dim}, precise=True)
        stored = weights.store(k, k, dim)
        mean = weights.attend(k, stored, scale=0, last=self.group)
        weights.overwrite(stored, self.norm(weights, mean, "k_layernorm").rotate(rotary, dim), k)
        # The model turns a key by its group's first position, not its last. Turning the queries further does the same.
        q = self.norm(weights, q, "q_layernorm", dim).rotate(rotary, dim, shift=self.group - 1)
        return weights.select(q, stored, self.budget // self.group, self.group)
