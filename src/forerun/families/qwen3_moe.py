"""Qwen3 MoE: Qwen3 with experts in place of the MLP, in all layers or in some."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Gguf
from forerun.families.layer_types import FULL, SLIDING
from forerun.families.mixture import read_mixture, sparse_layers
from forerun.families.qwen3 import Qwen3
from forerun.ops.recording import Value, Weights


class Qwen3Moe(Qwen3):
    architectures = ("Qwen3MoeForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Qwen3.defaults | {
        "head_dim": None,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
    }
    gguf = Gguf(("qwen3moe",), {"norm_topk_prob": True})

    def read_layer_types(self, config: Fields) -> list[str]:
        return [SLIDING if config.flag("use_sliding_window") else FULL] * self.layers

    def read_mlp(self, config: Fields) -> None:
        super().read_mlp(config)
        self.mixture = read_mixture(config, "moe_intermediate_size")
        self.renormalize = config.flag("norm_topk_prob")
        self.sparse = sparse_layers(config, self.layers)

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        if not self.sparse[index]:
            return super().mlp(layer, x, index)
        weights, (experts, chosen, width) = layer["mlp"], self.mixture
        return weights.experts(x, weights.route(x, "gate", experts, chosen, self.renormalize), width, "swiglu")
