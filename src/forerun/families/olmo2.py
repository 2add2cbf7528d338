"""OLMo 2: a norm after each branch, not before it, and one over all of the queries or keys."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Gguf
from forerun.families.llama import Llama
from forerun.ops.recording import Value, Weights


class Olmo2(Llama):
    architectures = ("Olmo2ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    gguf = Gguf(("olmo2",))

    def read(self, config: Fields) -> None:
        config.allow_only("clip_qkv", [None])
        config.allow_only("mlp_bias", [False])
        super().read(config)

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        x += self.norm(weights, self.attention(weights, x, index), "post_attention_layernorm")
        return x + self.norm(weights, self.mlp(weights, x, index), "post_feedforward_layernorm")

    def norm_heads(self, weights: Weights, q: Value, k: Value) -> tuple[Value, Value]:
        return self.norm(weights, q, "q_norm"), self.norm(weights, k, "k_norm")
