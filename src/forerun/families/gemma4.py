"""Gemma 4: Gemma 3 with wider heads in its full layers, shared caches, an embedding for each layer, and experts."""

from dataclasses import replace
from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.base import MOST_HEAD_DIM
from forerun.families.gemma3 import Gemma3
from forerun.families.gguf import Blob, Holds, Key, PerLayer, Rows, Varies
from forerun.families.layer_types import FULL, SLIDING, periodic_types
from forerun.families.mixture import read_mixture
from forerun.families.rotary import of_layer_type, read_rotary
from forerun.ops.recording import Rotary, Value, Weights

_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25},
}
_UNIFIED = {"hidden_size_per_layer_input": 0, "max_position_embeddings": 262_144, "sliding_window": 1024}
"""The text side of the unified model (12B) differs only in these defaults."""


class Gemma4(Gemma3):
    architectures = (
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
    )
    defaults: ClassVar[dict[str, Any]] = Gemma3.defaults | {
        "hidden_size_per_layer_input": 256,
        "num_hidden_layers": 30,
        "rope_parameters": _ROPE,
        "sliding_window": 512,
        "vocab_size": 262_144,
    }
    per_layer_fields = ("head_dim", "num_key_value_heads")
    norm_offset = 0.0
    gguf = Gemma3.gguf.variant(
        "gemma4",
        fields={
            "head_dim": Key("attention.key_length_swa"),
            "per_layer_config": PerLayer(
                {"head_dim": "attention.key_length", "num_key_value_heads": "attention.head_count_kv"}
            ),
            "attention_k_eq_v": Holds("attn_k.weight", without="attn_v.weight"),
            "num_kv_shared_layers": Key("attention.shared_kv_layers"),
            "use_double_wide_mlp": Varies("feed_forward_length"),
            "hidden_size_per_layer_input": Key("embedding_length_per_layer_input"),
            "vocab_size_per_layer_input": Rows("per_layer_token_embd.weight"),
            "enable_moe_block": Holds("ffn_gate_inp.weight"),
            "top_k_experts": Key("expert_used_count"),
        },
        assumed={"attention.shared_kv_layers": 0, "embedding_length_per_layer_input": 0, "expert_used_count": None},
        only={"rope.dimension_count_swa": [Key("attention.key_length_swa")]},
        tensors={
            "layer_scalar": "layer_output_scale.weight",
            "router.per_expert_scale": "ffn_down_exps.scale",
            "router.scale": "ffn_gate_inp.scale",
        },
        spare=(r"\.attn_[kv][._]",),  # of the layers that read another layer's cache
        plus_one=(),
        ollama=Blob(tensors={"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}),
    )

    def __init__(self, name: str, config: Fields) -> None:
        own = _UNIFIED if config.get("model_type") == "gemma4_unified_text" else {}
        super().__init__(name, replace(config, values=own | config.values))

    def read(self, config: Fields) -> None:
        self.keys_are_values = config.flag("attention_k_eq_v")
        super().read(config)
        self.layer_heads = [self.read_heads(self.layer_config(config, index)) for index in range(self.layers)]
        self.unshared = self.layers - config.integer("num_kv_shared_layers", 0, least=0)
        self.last_stored = {self.layer_types[index]: index for index in range(self.unshared)}
        if self.last_stored.keys() != set(self.layer_types):
            raise config.invalid("num_kv_shared_layers", "small enough that a layer of each type keeps its own keys")
        if len(set(zip(self.layer_types, self.layer_heads, strict=True))) > len(self.last_stored):
            raise config.invalid("per_layer_config", "such that layers of one type have the same heads")
        self.unused = tuple(rf"layers\.{index}\.self_attn\.[kv]_" for index in range(self.unshared, self.layers))
        self.double_wide = config.flag("use_double_wide_mlp")
        sparse = config.flag("enable_moe_block")
        self.mixture = read_mixture(config, "moe_intermediate_size", "top_k_experts") if sparse else None
        self.input_dim = config.size("hidden_size_per_layer_input", 0, least=0)
        least = self.vocab_size if self.input_dim else 0
        self.input_vocab_size = config.size("vocab_size_per_layer_input", 262_144, least=least)

    def read_layer_types(self, config: Fields) -> list[str]:
        return [*periodic_types(config, self.layers, 6)[:-1], FULL]

    def read_rotary(self, config: Fields, index: int) -> Rotary | None:
        _, head_dim = self.read_heads(self.layer_config(config, index))
        return read_rotary(of_layer_type(config, self.layer_types[index], 1e4), head_dim)

    def layer_config(self, config: Fields, index: int) -> Fields:
        """A config gives the heads of its full layers in `per_layer_config`, or else in two fields of their own."""
        own = self.per_layer.get(index, {})
        if "per_layer_config" not in config.values and self.layer_types[index] == FULL:
            own = {"head_dim": config.size("global_head_dim", 512, most=MOST_HEAD_DIM)}
            if self.keys_are_values:
                own["num_key_value_heads"] = config.integer("num_global_key_value_heads", self.kv_heads)
        return replace(config, values=config.values | own)

    def forward(self, weights: Weights) -> Value:
        model = weights["model"]
        x = self.embed(model)
        inputs = self.layer_inputs(model, x) if self.input_dim else None
        x = x.tap()
        for index in range(self.layers):
            layer = model[f"layers.{index}"]
            x = self.layer(layer, x, index)
            if inputs:
                gate = layer.linear(x, "per_layer_input_gate", self.input_dim).apply("gelu_tanh")
                projected = layer.linear(gate * inputs[index], "per_layer_projection", self.hidden_size)
                x += self.norm(layer, projected, "post_per_layer_input_norm")
            x = layer.scale(x, "layer_scalar", 1).tap()
        return self.logits(weights, x)

    def layer_inputs(self, model: Weights, x: Value) -> list[Value]:
        width = self.layers * self.input_dim
        own = model.embed("embed_tokens_per_layer", self.input_vocab_size, width) * self.rounded_root(self.input_dim)
        projected = model.linear(x, "per_layer_model_projection", width) * self.hidden_size**-0.5
        inputs = (own + self.norm(model, projected, "per_layer_projection_norm", self.input_dim)) * 2**-0.5
        return inputs.split(*[self.input_dim] * self.layers)

    def attention(self, layer: Weights, x: Value, index: int) -> Value:
        weights, (kv_heads, head_dim), rotary = layer["self_attn"], self.layer_heads[index], self.rotaries[index]
        queries, keys = weights.rank.heads(self.heads, kv_heads, head_dim)
        if index >= self.unshared:
            q = weights.linear(x, "q_proj", queries, self.qkv_bias)
            stored = weights.stored_by(self.last_stored[self.layer_types[index]])
        else:
            values = {} if self.keys_are_values and self.layer_types[index] == FULL else {"v_proj": keys}
            q, *kv = weights.project(x, {"q_proj": queries, "k_proj": keys, **values}, self.qkv_bias)
            k = self.norm(weights, kv[0], "k_norm", head_dim).rotate(rotary, head_dim)
            stored = weights.store(k, weights.norm(kv[-1], None, self.eps, head_dim), head_dim, self.windows[index])
        q = self.norm(weights, q, "q_norm", head_dim).rotate(rotary, head_dim)
        return weights.linear(weights.attend(q, stored, scale=1.0), "o_proj", self.hidden_size, self.out_bias)

    def feed_forward(self, layer: Weights, x: Value, index: int) -> Value:
        width = self.intermediate_size * (2 if self.double_wide and index >= self.unshared else 1)
        dense = layer["mlp"].mlp(self.norm(layer, x, "pre_feedforward_layernorm"), width, "geglu")
        if self.mixture is None:
            return dense
        router, (experts, chosen, width) = layer["router"], self.mixture
        scaled = router.scale(router.norm(x, None, self.eps), "scale", x.span, self.hidden_size**-0.5)
        routing = router.route(scaled, "proj", experts, chosen, scales="per_expert_scale")
        sparse = layer.experts(self.norm(layer, x, "pre_feedforward_layernorm_2"), routing, width, "geglu")
        dense = self.norm(layer, dense, "post_feedforward_layernorm_1")
        return dense + self.norm(layer, sparse, "post_feedforward_layernorm_2")
