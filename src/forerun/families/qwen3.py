"""Qwen3: Qwen2 with a norm over each head's query and key, and biases only on request."""

from dataclasses import replace
from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.qwen2 import Qwen2
from forerun.ops.types import Attention
from forerun.runtime.loader import Loader


class Qwen3(Qwen2):
    architectures = ("Qwen3ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {"head_dim": 128}

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        return config.flag("attention_bias"), config.flag("attention_bias"), False

    def load_attention(self, loader: Loader, module: str, window: int | None) -> Attention:
        return replace(
            super().load_attention(loader, module, window),
            query_norm=loader.norm(f"{module}.q_norm", self.spec.head_dim, self.eps),
            key_norm=loader.norm(f"{module}.k_norm", self.spec.head_dim, self.eps),
        )
