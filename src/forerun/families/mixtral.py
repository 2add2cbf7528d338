"""Mixtral: Mistral with experts in place of each MLP."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.llama import Llama
from forerun.families.mistral import Mistral
from forerun.families.mixture import read_mixture
from forerun.ops.recording import Value, Weights


class Mixtral(Mistral):
    architectures = ("MixtralForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Mistral.defaults | {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
    }
    gguf = Llama.gguf.variant("llama", marked_by="expert_count")

    def read_mlp(self, config: Fields) -> None:
        super().read_mlp(config)
        self.mixture = read_mixture(config, "intermediate_size")

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        weights, (experts, chosen, width) = layer["mlp"], self.mixture
        return weights.experts(x, weights.route(x, "gate", experts, chosen), width, "swiglu")
