"""Nemotron-H and Nemotron 3: a layer is one mixer, which is Mamba-2, attention without RoPE, an MLP or experts."""

from dataclasses import replace
from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Blob, Gguf, Holds, Key, Known, LayerTypes, Rows
from forerun.families.layer_types import FULL, LINEAR, layer_types
from forerun.families.llama import Llama
from forerun.families.mamba2 import Mamba2, with_current_types
from forerun.families.mixture import SIGMOID_ONLY, read_sigmoid_mixture
from forerun.ops.recording import Rotary, Value, Weights

_MLP, _EXPERTS = "mlp", "moe"
_LETTERS = {"M": LINEAR, "*": FULL, "-": _MLP, "E": _EXPERTS}
_BIAS = "gate.e_score_correction_bias"
_UNGATED = "up_proj", "down_proj"
_OF_EXPERTS = {
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": "moe_latent_size",
    "norm_topk_prob": "expert_weights_norm",
    "routed_scaling_factor": "expert_weights_scale",
}


class NemotronH(Llama):
    architectures = ("NemotronHForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "conv_kernel": 4,
        "mamba_head_dim": 64,
        "mamba_num_heads": 128,
        "max_position_embeddings": 4096,
        "moe_intermediate_size": 7688,
        "n_groups": 8,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "ssm_state_size": 128,
    }
    gguf = Gguf(
        ("nemotron_h_moe", "nemotron_h"),
        {
            "layer_types": LayerTypes({"ssm_a": LINEAR, "ffn_gate_inp.weight": _EXPERTS, "ffn_up.weight": _MLP}),
            "layer_norm_epsilon": Key("attention.layer_norm_epsilon"),
            "rms_norm_eps": None,
            "rope_parameters": None,
            "mamba_num_heads": Key("ssm.time_step_rank"),
            "n_groups": Key("ssm.group_count"),
            "mamba_head_dim": Key("ssm.inner_size", per="ssm.time_step_rank"),
            "ssm_state_size": Key("ssm.state_size"),
            "conv_kernel": Key("ssm.conv_kernel"),
            "use_conv_bias": Holds("ssm_conv1d.bias"),
            "use_bias": Holds("ssm_in.bias"),
            "mlp_bias": Holds(("ffn_down.bias", "ffn_down_shexp.bias")),
            **{field: Known("expert_count", {0: None}, otherwise=Key(key)) for field, key in _OF_EXPERTS.items()},
        },
        assumed={
            "attention.layer_norm_epsilon": Key("attention.layer_norm_rms_epsilon"),
            "expert_count": 0,
            "moe_latent_size": None,
        },
        only=SIGMOID_ONLY,
        ollama=Blob(
            tensors={"ffn_latent_in.weight": "ffn_latent_down.weight", "ffn_latent_out.weight": "ffn_latent_up.weight"},
            known={"moe_latent_size": Rows("blk.1.ffn_latent_down.weight")},
        ),
        tensors={"mixer.dt_bias": "ssm_dt.bias", f"mixer.{_BIAS}": "exp_probs_b.bias"},
    )
    attention_module = "mixer"

    def read(self, config: Fields) -> None:
        config.allow_only("attention_bias", [False])
        config.allow_only("mamba_hidden_act", ["silu", "swish"])
        config.allow_only("sliding_window", [None])
        super().read(_as_llamas(with_current_types(config)))
        self.eps = config.number("layer_norm_epsilon", 1e-5)
        self.mamba = Mamba2.read(
            config,
            heads="mamba_num_heads",
            groups=_either(config, "mamba_n_groups", "n_groups"),
            head_dim="mamba_head_dim",
            state_size="ssm_state_size",
            conv_width=_either(config, "mamba_d_conv", "conv_kernel"),
            conv_bias=_either(config, "mamba_conv_bias", "use_conv_bias"),
            bias="use_bias",
        )

    def read_layer_types(self, config: Fields) -> list[str]:
        return layer_types(config, [FULL] * self.layers, LINEAR, _MLP, _EXPERTS)

    def read_rotary(self, config: Fields, index: int) -> Rotary | None:
        return None

    def read_mlp(self, config: Fields) -> None:
        config.allow_only("mlp_hidden_act", ["relu2"])
        self.intermediate_size = config.size("intermediate_size", 21_504)
        self.mixture = read_sigmoid_mixture(config, _BIAS)
        self.shared_width = config.size("moe_shared_expert_intermediate_size", 7688)
        self.latent_size = config.size("moe_latent_size", 0, least=0)

    def forward(self, weights: Weights) -> Value:
        model = weights["backbone"]
        x = model.embed("embeddings", self.vocab_size, self.hidden_size).tap()
        for index in range(self.layers):
            layer = model[f"layers.{index}"]
            x = (x + self.mixer(layer, self.norm(layer, x, "norm"), index)).tap()
        return weights.logits(self.norm(model, x, "norm_f"), "lm_head", self.vocab_size, self.tied)

    def mixer(self, layer: Weights, x: Value, index: int) -> Value:
        weights, layer_type = layer["mixer"], self.layer_types[index]
        if layer_type == LINEAR:
            return self.mamba.mix(weights, x, self.eps)
        if layer_type == _MLP:
            return weights.mlp(x, self.intermediate_size, "relu2", self.mlp_bias, _UNGATED)
        return self.experts(weights, x) if layer_type == _EXPERTS else self.attention(layer, x, index)

    def experts(self, weights: Weights, x: Value) -> Value:
        """The routed ones may work in a narrower, latent space."""
        inputs = weights.linear(x, "fc1_latent_proj", self.latent_size, self.mlp_bias) if self.latent_size else x
        routed = self.mixture.mix(weights, x, inputs, "relu2")
        if self.latent_size:
            routed = weights.linear(routed, "fc2_latent_proj", self.hidden_size, self.mlp_bias)
        return routed + weights["shared_experts"].mlp(x, self.shared_width, "relu2", self.mlp_bias, _UNGATED)


def _as_llamas(config: Fields) -> Fields:
    """The list of layers, which older configs spell with a letter for each, also gives their number."""
    types, pattern = config.get("layer_types"), config.get("hybrid_override_pattern")
    if not isinstance(types, list):
        if not isinstance(pattern, str) or not pattern or set(pattern) - _LETTERS.keys():
            raise config.invalid("hybrid_override_pattern", f"one of the letters {''.join(_LETTERS)} for each layer")
        types = [_LETTERS[letter] for letter in pattern]
    head_dim = config.get("head_dim", config.get("attention_head_dim", 128))
    return replace(
        config, values=config.values | {"layer_types": types, "num_hidden_layers": len(types), "head_dim": head_dim}
    )


def _either(config: Fields, older: str, key: str) -> str:
    return key if config.get(older) is None else older
