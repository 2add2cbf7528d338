"""Qwen3: Qwen2 with a norm over each head's query and key, and biases only on request."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.qwen2 import Qwen2
from forerun.ops.recording import Value, Weights


class Qwen3(Qwen2):
    architectures = ("Qwen3ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {"head_dim": 128}

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        return config.flag("attention_bias"), config.flag("attention_bias"), False

    def place(self, weights: Weights, heads: Value, name: str, index: int) -> Value:
        return super().place(weights, weights.norm(heads, f"{name}_norm", self.eps, self.head_dim), name, index)
