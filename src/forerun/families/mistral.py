"""Mistral: Llama with a sliding window."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.layer_types import SLIDING, layer_types
from forerun.families.llama import Llama


class Mistral(Llama):
    architectures = ("MistralForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        return False, False, False

    def read_layer_types(self, config: Fields) -> list[str]:
        return layer_types(config, [SLIDING] * self.layers)
