"""Qwen3.5 MoE: Qwen3.5 with experts in place of each MLP, beside one gated expert that every token uses."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Key
from forerun.families.mixture import read_mixture
from forerun.families.qwen3_5 import Qwen35
from forerun.ops.recording import Value, Weights


class Qwen35Moe(Qwen35):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    defaults: ClassVar[dict[str, Any]] = Qwen35.defaults | {
        "moe_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 2,
    }
    gguf = Qwen35.gguf.variant(
        "qwen35moe", fields={"shared_expert_intermediate_size": Key("expert_shared_feed_forward_length")}
    )
    renormalize = True

    def read_mlp(self, config: Fields) -> None:
        config.allow_only("hidden_act", ["silu", "swish"])
        config.allow_only("mlp_only_layers", [[]])
        config.allow_only("norm_topk_prob", [True])
        self.mixture = read_mixture(config, "moe_intermediate_size")
        self.shared_width = config.size("shared_expert_intermediate_size", 512)

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        weights, (experts, chosen, width) = layer["mlp"], self.mixture
        gate = weights.linear(x, "shared_expert_gate", 1).apply("sigmoid")
        shared = weights["shared_expert"].mlp(x, self.shared_width, "swiglu") * gate
        return shared + weights.experts(x, weights.route(x, "gate", experts, chosen, self.renormalize), width, "swiglu")
