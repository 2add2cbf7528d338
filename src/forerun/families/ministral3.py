"""Ministral 3 and Devstral 2: Mistral whose queries grow with their position, as in Llama 4."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Key, Rope
from forerun.families.layer_types import SLIDING
from forerun.families.mistral import Mistral
from forerun.families.rotary import rope_section
from forerun.ops.recording import Value, Weights

_BETA = "llama_4_scaling_beta"
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384}


class Ministral3(Mistral):
    architectures = ("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")
    defaults: ClassVar[dict[str, Any]] = Mistral.defaults | {
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, _BETA: 0.1},
        "sliding_window": None,
    }
    gguf = Mistral.gguf.variant(
        "mistral3",
        fields={"rope_parameters": Rope({_BETA: Key("attention.temperature_scale")})},
        marked_by="attention.temperature_scale",
    )

    def read(self, config: Fields) -> None:
        super().read(config)
        rope = rope_section(config)
        self.beta = 0 if rope.get(_BETA) == 0 else rope.number(_BETA)
        self.period = rope.size("original_max_position_embeddings")

    def read_layer_types(self, config: Fields) -> list[str]:
        config.allow_only("layer_types", [[SLIDING] * self.layers])
        return [SLIDING] * self.layers

    def norm_heads(self, weights: Weights, q: Value, k: Value) -> tuple[Value, Value]:
        return q * weights.position_gain(self.beta, self.period) if self.beta else q, k
