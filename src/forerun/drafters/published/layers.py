"""The layers that published drafters are made of: a family's, with a window wherever `layer_types` puts one."""

from forerun.config.model_fields import Fields
from forerun.families.layer_types import FULL, layer_types
from forerun.families.llama import Llama
from forerun.families.qwen3 import Qwen3
from forerun.ops.recording import Stored, Value, Weights


class LlamaLayers(Llama):
    def read_layer_types(self, config: Fields) -> list[str]:
        return layer_types(config, [FULL] * self.layers)


class Qwen3Layers(LlamaLayers, Qwen3):
    pass


class BlockLayers(LlamaLayers):
    """Keys and values have a product apart from the queries', since the text's rows need nothing else."""

    def attention(self, layer: Weights, x: Value, index: int) -> Value:
        weights = layer["self_attn"]
        q = self.turned(
            weights, weights.linear(x, "q_proj", self.heads * self.head_dim, self.qkv_bias), "q_norm", index
        )
        attended = weights.attend(q, self.store(weights, x, index), self.scale)
        return weights.linear(attended, "o_proj", self.hidden_size, self.out_bias)

    def store(self, weights: Weights, x: Value, index: int) -> Stored:
        k, v = self.keys_and_values(weights, x)
        return weights.store(self.turned(weights, k, "k_norm", index), v, self.head_dim, self.windows[index])

    def keys_and_values(self, weights: Weights, x: Value) -> list[Value]:
        return weights.project(x, dict.fromkeys(("k_proj", "v_proj"), self.kv_heads * self.head_dim), self.qkv_bias)

    def turned(self, weights: Weights, heads: Value, norm: str, index: int) -> Value:
        return self.norm(weights, heads, norm, self.head_dim).rotate(self.rotaries[index], self.head_dim)


class Qwen3BlockLayers(BlockLayers, Qwen3):
    pass
