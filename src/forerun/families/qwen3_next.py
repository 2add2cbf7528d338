"""Qwen3-Next: Qwen3.5 MoE whose delta nets fuse their projections, key head by key head."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Holds
from forerun.families.mixture import read_mixture, sparse_layers
from forerun.families.qwen3_5_moe import Qwen35Moe
from forerun.ops.recording import Span, Value, Weights


class Qwen3Next(Qwen35Moe):
    architectures = ("Qwen3NextForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Qwen35Moe.defaults | {"num_experts": 512, "num_experts_per_tok": 10}
    gguf = Qwen35Moe.gguf.variant(
        "qwen3next",
        fields={"fused_qkvz": Holds("ssm_in.weight")},
        tensors={
            "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
            "linear_attn.in_proj_z.weight": "attn_gate.weight",
        },
        tiled_value_heads=False,
    )

    def read(self, config: Fields) -> None:
        super().read(config)
        self.fused_qkvz = config.flag("fused_qkvz", True)  # all but the first GGUF files have them as Qwen3.5 does

    def read_mlp(self, config: Fields) -> None:
        config.allow_only("hidden_act", ["silu", "swish"])
        self.intermediate_size = config.size("intermediate_size", 5632)
        self.mixture = read_mixture(config, "moe_intermediate_size")
        self.shared_width = config.size("shared_expert_intermediate_size", 512)
        self.renormalize = config.flag("norm_topk_prob", True)
        self.sparse = sparse_layers(config, self.layers)

    def delta_inputs(self, weights: Weights, x: Value, keys: Span, values: Span) -> list[Value]:
        heads = values.per_head(self.value_dim)
        rates = {"in_proj_ba": Span.interleaved([heads, heads], self.key_heads)}
        if self.fused_qkvz:
            fused = Span.interleaved([keys, keys, values, values], self.key_heads)
            qkvz, ba = weights.project(x, {"in_proj_qkvz": fused} | rates)
            qkv, gate = qkvz.split(keys + keys + values, values)
        else:
            qkv, gate, ba = weights.project(x, {"in_proj_qkv": keys + keys + values, "in_proj_z": values} | rates)
        return [qkv, gate, *ba.split(heads, heads)]

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        return (
            super().mlp(layer, x, index)
            if self.sparse[index]
            else layer["mlp"].mlp(x, self.intermediate_size, "swiglu")
        )
