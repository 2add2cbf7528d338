"""Granite 3: Llama with constant factors on the embeddings, the scores, each branch and the logits."""

from forerun.config.model_fields import Fields
from forerun.families.gguf import Gguf, Key
from forerun.families.llama import Llama
from forerun.ops.recording import Value, Weights


class Granite(Llama):
    architectures = ("GraniteForCausalLM",)
    gguf = Gguf(
        ("granite",),
        {
            "embedding_multiplier": Key("embedding_scale"),
            "attention_multiplier": Key("attention.scale"),
            "residual_multiplier": Key("residual_scale"),
            "logits_scaling": Key("logit_scale"),
        },
        assumed={"embedding_scale": 1, "residual_scale": 1},
        only={"rope.scaling.finetuned": [True]},  # its files switch rotation off with that key
        paired_heads=True,
    )

    def read(self, config: Fields) -> None:
        super().read(config)
        self.embedding_multiplier = config.number("embedding_multiplier", 1)
        self.scale = config.number("attention_multiplier", 1)
        self.residual_multiplier = config.number("residual_multiplier", 1)
        self.logits_scaling = config.number("logits_scaling", 1)

    def embed(self, model: Weights) -> Value:
        return super().embed(model) * self.embedding_multiplier

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        x += self.attention(weights, self.norm(weights, x, "input_layernorm"), index) * self.residual_multiplier
        fed = self.mlp(weights, self.norm(weights, x, "post_attention_layernorm"), index)
        return x + fed * self.residual_multiplier

    def logits(self, weights: Weights, x: Value) -> Value:
        return super().logits(weights, x) * (1 / self.logits_scaling)
