"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values, and an optional window in the later layers."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Gguf
from forerun.families.layer_types import FULL, SLIDING, layer_types
from forerun.families.llama import Llama


class Qwen2(Llama):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen2ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
    }
    gguf = Gguf(("qwen2",))

    def read(self, config: Fields) -> None:
        config.allow_only("dual_chunk_attention_config", [{}])
        super().read(config)

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        return True, False, False

    def read_layer_types(self, config: Fields) -> list[str]:
        if not config.flag("use_sliding_window"):
            return super().read_layer_types(config)
        first = config.integer("max_window_layers", 28, least=0)
        return layer_types(config, [SLIDING if index >= first else FULL for index in range(self.layers)])
