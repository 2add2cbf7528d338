"""Phi-3 and Phi-4: Llama whose rotation may cover only part of a head, and is stretched by LongRoPE."""

from dataclasses import replace
from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Gguf, Key, Known
from forerun.families.layer_types import SLIDING
from forerun.families.llama import Llama
from forerun.families.rotary import read_rotary
from forerun.ops.recording import Rotary


class Phi3(Llama):
    architectures = ("Phi3ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    gguf = Gguf(
        ("phi3",),
        {"original_max_position_embeddings": Key("rope.scaling.original_context_length")},
        assumed={
            "rope.freq_base": Known("context_length", {4096: 10_000}),
            "rope.scaling.original_context_length": None,
        },
    )

    def read(self, config: Fields) -> None:
        for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
            config.allow_only(key, [False])
        for key in ("rope_scaling", "rope_parameters"):
            rope = config.section(key)
            if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # what its first configs call LongRoPE
                config = replace(config, values=config.values | {key: rope.values | {"rope_type": "longrope"}})
        super().read(config)

    def read_layer_types(self, config: Fields) -> list[str]:
        return [SLIDING] * self.layers

    def read_rotary(self, config: Fields, index: int) -> Rotary | None:
        return read_rotary(config, self.head_dim, partial=True)
