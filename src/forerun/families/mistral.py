"""Mistral: Llama with a sliding window."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.llama import Llama, sliding_windows


class Mistral(Llama):
    architectures = ("MistralForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        return False, False, False

    def read_windows(self, config: Fields) -> list[int | None]:
        return sliding_windows(config, self.layers)
