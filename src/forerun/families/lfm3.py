"""LFM3: LFM2 with a norm after each branch too, a gate for each attention head, and sliding layers."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import SLIDING_ROPE, Gguf, Holds
from forerun.families.layer_types import FULL, SLIDING, layer_types
from forerun.families.lfm2 import CONV, Lfm2
from forerun.families.rotary import of_layer_type
from forerun.ops.recording import Rotary, Value, Weights

_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.5},
}


class Lfm3(Lfm2):
    architectures = ("Lfm3ForCausalLM", "Lfm3VlForConditionalGeneration")
    defaults: ClassVar[dict[str, Any]] = Lfm2.defaults | {
        "conv_L_cache": 7,
        "head_dim": 128,
        "num_key_value_heads": 4,
        "rope_parameters": _ROPE,
        "sliding_window": 256,
    }
    gguf = Gguf(
        ("lfm3",),
        {
            **Lfm2.gguf.fields,
            "rope_parameters": SLIDING_ROPE,
            "use_sandwich_norm": Holds("post_ffw_norm.weight"),
            "use_attention_gate": Holds("attn_gate.weight"),
        },
        tensors={
            "model.embedding_norm.weight": "output_norm.weight",
            "post_operator_norm.weight": "post_attention_norm.weight",
            "post_ffn_norm.weight": "post_ffw_norm.weight",
            "self_attn.g_proj.weight": "attn_gate.weight",
        },
        named_as="lfm2",
    )

    def read(self, config: Fields) -> None:
        super().read(config)
        self.eps = config.number("rms_norm_eps", self.eps)  # transformers takes either name
        self.sandwich, self.gated = config.flag("use_sandwich_norm", True), config.flag("use_attention_gate", True)

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        return config.flag("attention_bias"), config.flag("attention_bias"), False

    def read_layer_types(self, config: Fields) -> list[str]:
        default = [(SLIDING if index else CONV, CONV, FULL, CONV)[index % 4] for index in range(self.layers)]
        return layer_types(config, default, SLIDING, CONV)

    def read_rotary(self, config: Fields, index: int) -> Rotary | None:
        return super().read_rotary(of_layer_type(config, self.layer_types[index], config.number("rope_theta")), index)

    def read_mlp(self, config: Fields) -> None:
        self.intermediate_size = config.size("intermediate_size", 7680)

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        for branch, norm in ((self.operator, "operator_norm"), (self.mlp, "ffn_norm")):
            y = branch(weights, self.norm(weights, x, norm), index)
            x += self.norm(weights, y, f"post_{norm}") if self.sandwich else y
        return x

    def attention(self, layer: Weights, x: Value, index: int) -> Value:
        weights = layer["self_attn"]
        queries, keys = weights.rank.heads(self.heads, self.kv_heads, self.head_dim)
        q, k, v = weights.project(x, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, self.qkv_bias)
        attended = self.attend(weights, q, k, v, index)
        if self.gated:
            attended *= weights.linear(x, "g_proj", queries.per_head(self.head_dim)).apply("sigmoid")
        return weights.linear(attended, "o_proj", self.hidden_size, self.out_bias)

    def norm_heads(self, weights: Weights, q: Value, k: Value) -> tuple[Value, Value]:
        return self.norm(weights, q, "q_norm", self.head_dim), self.norm(weights, k, "k_norm", self.head_dim)
