"""The text side of Qwen3-VL MoE, which is Qwen3 MoE with other defaults and transposed stacks of experts."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.qwen3_moe import Qwen3Moe
from forerun.ops.recording import Value, Weights


class Qwen3VlMoe(Qwen3Moe):
    architectures = ("Qwen3VLMoeForConditionalGeneration",)
    defaults: ClassVar[dict[str, Any]] = Qwen3Moe.defaults | {
        "intermediate_size": 5632,
        "max_position_embeddings": 128_000,
        "moe_intermediate_size": 1408,
        "norm_topk_prob": True,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 16,
        "rope_theta": 5e5,
    }
    gguf = Qwen3Moe.gguf.variant("qwen3vlmoe")

    def read_mlp(self, config: Fields) -> None:
        config.allow_only("norm_topk_prob", [True])
        super().read_mlp(config)

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        return super().mlp(layer.stored_as("stacked_either_way"), x, index)
