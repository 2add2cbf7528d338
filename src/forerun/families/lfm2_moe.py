"""LFM2 MoE: LFM2 with experts, which a sigmoid router chooses, in all but its first layers."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Holds, Key
from forerun.families.lfm2 import Lfm2
from forerun.families.mixture import SIGMOID_ONLY, read_sigmoid_mixture
from forerun.ops.recording import Value, Weights


class Lfm2Moe(Lfm2):
    architectures = ("Lfm2MoeForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Lfm2.defaults | {
        "moe_intermediate_size": 1792,
        "num_experts": 32,
        "num_experts_per_tok": 4,
    }
    gguf = Lfm2.gguf.variant(
        "lfm2moe",
        fields={
            "num_dense_layers": Key("leading_dense_block_count"),
            "use_expert_bias": Holds("exp_probs_b.bias"),
            "routed_scaling_factor": Key("expert_weights_scale"),
        },
        assumed={"expert_weights_scale": 1},
        only=SIGMOID_ONLY,
        tensors={"feed_forward.expert_bias": "exp_probs_b.bias"},
    )

    def read_mlp(self, config: Fields) -> None:
        self.intermediate_size = config.size("intermediate_size", 7168)
        self.dense_layers = config.integer("num_dense_layers", 2, least=0)
        bias = "expert_bias" if config.flag("use_expert_bias", True) else None
        self.mixture = read_sigmoid_mixture(config, bias, eps=1e-6)

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        if index < self.dense_layers:
            return super().mlp(layer, x, index)
        return self.mixture.mix(layer["feed_forward"], x, x, "swiglu")
