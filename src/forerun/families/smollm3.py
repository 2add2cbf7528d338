"""SmolLM3: Llama in which every fourth layer has no rotary positions (NoPE)."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Gguf, Key
from forerun.families.layer_types import FULL, SLIDING, layer_types
from forerun.families.llama import Llama
from forerun.ops.recording import Rotary


class SmolLm3(Llama):
    architectures = ("SmolLM3ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    gguf = Gguf(
        ("smollm3",),
        {"no_rope_layers": Key("attention.rope_pattern")},
        assumed={"attention.rope_pattern": None},
        paired_heads=True,
    )

    def read_layer_types(self, config: Fields) -> list[str]:
        slides = config.flag("use_sliding_window")
        default = [SLIDING if slides and not self.rotates(config, index) else FULL for index in range(self.layers)]
        return layer_types(config, default)

    def read_rotary(self, config: Fields, index: int) -> Rotary | None:
        return super().read_rotary(config, index) if self.rotates(config, index) else None

    def rotates(self, config: Fields, index: int) -> bool:
        """Despite its name, `no_rope_layers` has a 1 for each layer that does rotate."""
        marks = config.get("no_rope_layers")
        if marks is None:
            return (index + 1) % config.integer("no_rope_layer_interval", 4) != 0
        if not isinstance(marks, list) or len(marks) < self.layers or marks[index] not in (0, 1):
            raise config.invalid("no_rope_layers", f"a list with 0 or 1 for each of {self.layers} layers")
        return bool(marks[index])
