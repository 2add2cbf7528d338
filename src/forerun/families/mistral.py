"""Mistral: Llama with a sliding window, which Ministral has in only some layers."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Blob, Gguf
from forerun.families.layer_types import SLIDING, layer_types
from forerun.families.llama import Llama


class Mistral(Llama):
    architectures: ClassVar[tuple[str, ...]] = (
        "MistralForCausalLM",
        "MinistralForCausalLM",
        "Mistral3ForConditionalGeneration",
    )
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    gguf = Gguf(
        ("mistral3",),  # older ones are written as Llama
        only={"expert_count": [0]},
        paired_heads=True,
        ollama=Blob(
            keys={
                "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
                "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
                "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
                "rope.scaling_beta": "attention.temperature_scale",
            },
            tokenizer={"ggml.pre": "tekken"},
        ),
    )

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        return False, False, False

    def read_layer_types(self, config: Fields) -> list[str]:
        return layer_types(config, [SLIDING] * self.layers)
