"""Qwen3: Qwen2 with a norm over each head's query and key, and biases only on request."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Gguf
from forerun.families.qwen2 import Qwen2
from forerun.ops.recording import Value, Weights


class Qwen3(Qwen2):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {"head_dim": 128}
    gguf = Gguf(("qwen3",))

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        return config.flag("attention_bias"), config.flag("attention_bias"), False

    def norm_heads(self, weights: Weights, q: Value, k: Value) -> tuple[Value, Value]:
        return self.norm(weights, q, "q_norm", self.head_dim), self.norm(weights, k, "k_norm", self.head_dim)
