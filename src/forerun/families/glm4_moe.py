"""GLM-4.5 to 4.7: half of each head is rotated, and experts that a sigmoid router chooses run beside shared ones."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Gguf, Holds, Key
from forerun.families.llama import Llama
from forerun.families.mixture import SIGMOID_ONLY, read_sigmoid_mixture
from forerun.families.rotary import read_rotary
from forerun.ops.recording import Rotary, Value, Weights

_BIAS = "gate.e_score_correction_bias"


class Glm4Moe(Llama):
    architectures = ("Glm4MoeForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131_072,
        "moe_intermediate_size": 1408,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
    }
    gguf = Gguf(
        ("glm4moe",),
        {
            "attention_bias": Holds(("attn_q.bias", "attn_qkv.bias")),
            "use_qk_norm": Holds("attn_q_norm.weight"),
            "first_k_dense_replace": Key("leading_dense_block_count"),
            "n_shared_experts": Key("expert_shared_count"),
            "norm_topk_prob": Key("expert_weights_norm"),
            "routed_scaling_factor": Key("expert_weights_scale"),
        },
        only=SIGMOID_ONLY,
        tensors={f"mlp.{_BIAS}": "exp_probs_b.bias"},
    )

    def read(self, config: Fields) -> None:
        super().read(config)
        self.norms_heads = config.flag("use_qk_norm")
        self.unused = (rf"^layers\.{self.layers}\.",)  # its multi-token module

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        return config.flag("attention_bias"), False, False

    def read_rotary(self, config: Fields, index: int) -> Rotary | None:
        return read_rotary(config, self.head_dim, partial=True)

    def read_mlp(self, config: Fields) -> None:
        super().read_mlp(config)
        self.dense_layers = config.integer("first_k_dense_replace", 1, least=0)
        self.mixture = read_sigmoid_mixture(config, _BIAS)
        self.shared_width = config.size("n_shared_experts", 1, most=self.mixture.experts) * self.mixture.width

    def norm_heads(self, weights: Weights, q: Value, k: Value) -> tuple[Value, Value]:
        if not self.norms_heads:
            return q, k
        return self.norm(weights, q, "q_norm", self.head_dim), self.norm(weights, k, "k_norm", self.head_dim)

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        if index < self.dense_layers:
            return super().mlp(layer, x, index)
        routed = self.mixture.mix(layer["mlp"], x, x, "swiglu")
        return routed + layer["mlp.shared_experts"].mlp(x, self.shared_width, "swiglu")
