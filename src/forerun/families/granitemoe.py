"""Granite 3 MoE: Granite with experts in place of each MLP."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.granite import Granite
from forerun.families.mixture import read_mixture
from forerun.ops.recording import Value, Weights


class GraniteMoe(Granite):
    architectures = ("GraniteMoeForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Granite.defaults | {"num_experts": 8, "num_experts_per_tok": 2}
    gguf = Granite.gguf.variant(
        "granitemoe",
        only={"expert_shared_feed_forward_length": [0]},
        tensors={"block_sparse_moe.router.weight": "ffn_gate_inp.weight"},
    )

    def read_mlp(self, config: Fields) -> None:
        super().read_mlp(config)
        config.allow_only("shared_intermediate_size", [0])
        self.mixture = read_mixture(config, "intermediate_size")

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        weights, (experts, chosen, width) = layer["block_sparse_moe"], self.mixture
        return weights.experts(x, weights.route(x, "router", experts, chosen), width, "swiglu")
