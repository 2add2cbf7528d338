"""Granite 4: Granite with Mamba-2 in most layers, and a shared MLP that may have experts beside it."""

from dataclasses import replace
from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Gguf, Holds, Key, LayerTypes
from forerun.families.granitemoe import GraniteMoe
from forerun.families.layer_types import LINEAR, layer_types
from forerun.families.mamba2 import Mamba2, with_current_types
from forerun.families.mixture import read_mixture
from forerun.ops.recording import Rotary, Value, Weights

_SHARED = {
    f"shared_mlp.{role}_proj.weight": (f"ffn_{role}_shexp.weight", f"ffn_{role}.weight")
    for role in ("gate", "up", "down")
}


class GraniteMoeHybrid(GraniteMoe):
    architectures = ("GraniteMoeHybridForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = GraniteMoe.defaults | {
        "mamba_d_conv": 4,
        "mamba_d_state": 256,
        "mamba_n_groups": 1,
        "mamba_n_heads": 128,
        "num_local_experts": 8,
    }
    gguf = Gguf(
        ("granitehybrid",),
        {
            **GraniteMoe.gguf.fields,
            "layer_types": LayerTypes({"ssm_a": LINEAR}),
            "rope_parameters": None,
            "num_local_experts": Key("expert_count"),
            "shared_intermediate_size": Key("expert_shared_feed_forward_length"),
            "mamba_n_heads": Key("ssm.time_step_rank"),
            "mamba_n_groups": Key("ssm.group_count"),
            "mamba_d_head": Key("ssm.inner_size", per="ssm.time_step_rank"),
            "mamba_d_state": Key("ssm.state_size"),
            "mamba_d_conv": Key("ssm.conv_kernel"),
            "mamba_conv_bias": Holds("ssm_conv1d.bias"),
            "mamba_proj_bias": Holds("ssm_in.bias"),
        },
        assumed={**GraniteMoe.gguf.assumed, "expert_count": 0, "rope.scaling.finetuned": True},
        only={"rope.scaling.finetuned": [False]},  # Bamba's files switch rotation on with that key
        tensors={**GraniteMoe.gguf.tensors, **_SHARED, "mamba.dt_bias": "ssm_dt.bias"},
    )

    def read(self, config: Fields) -> None:
        config.allow_only("position_embedding_type", ["nope", "rope"])
        super().read(with_current_types(config))
        if config.get("mamba_d_head", "auto") == "auto":
            head_dim = config.size("mamba_expand", 2) * self.hidden_size // config.integer("mamba_n_heads")
            config = replace(config, values=config.values | {"mamba_d_head": head_dim})
        self.mamba = Mamba2.read(
            config,
            heads="mamba_n_heads",
            groups="mamba_n_groups",
            head_dim="mamba_d_head",
            state_size="mamba_d_state",
            conv_width="mamba_d_conv",
            conv_bias="mamba_conv_bias",
            bias="mamba_proj_bias",
        )

    def read_layer_types(self, config: Fields) -> list[str]:
        return layer_types(config, [LINEAR] * self.layers, LINEAR)

    def read_rotary(self, config: Fields, index: int) -> Rotary | None:
        return super().read_rotary(config, index) if config.get("position_embedding_type") == "rope" else None

    def read_mlp(self, config: Fields) -> None:
        config.allow_only("hidden_act", ["silu", "swish"])
        self.shared_width = config.size("shared_intermediate_size", 1024)
        self.sparse = config.integer("num_local_experts", 0, least=0) > 0
        if self.sparse:
            self.mixture = read_mixture(config, "intermediate_size")

    def attention(self, layer: Weights, x: Value, index: int) -> Value:
        if self.layer_types[index] == LINEAR:
            return self.mamba.mix(layer["mamba"], x, self.eps)
        return super().attention(layer, x, index)

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        shared = layer["shared_mlp"].mlp(x, self.shared_width, "swiglu")
        return shared + super().mlp(layer, x, index) if self.sparse else shared
