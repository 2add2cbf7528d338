"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values, and an optional window in the later layers."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.llama import Llama, sliding_windows


class Qwen2(Llama):
    architectures = ("Qwen2ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
    }

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        return True, False, False

    def read_windows(self, config: Fields) -> list[int | None]:
        config.allow_only("dual_chunk_attention_config", [{}])
        if not config.flag("use_sliding_window"):
            return super().read_windows(config)
        return sliding_windows(config, self.layers, first=config.integer("max_window_layers", 28, least=0))
