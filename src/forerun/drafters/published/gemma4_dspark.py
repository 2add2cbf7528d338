"""DeepSpec's DSpark for Gemma 4, whose layers are that family's full ones."""

from forerun.config.model_fields import Fields
from forerun.drafters.published.dspark import DSpark
from forerun.drafters.published.layers import BlockLayers
from forerun.families.gemma4 import Gemma4
from forerun.families.layer_types import FULL
from forerun.ops.recording import Value, Weights


class _Layers(BlockLayers, Gemma4):
    def read(self, config: Fields) -> None:
        config.allow_only("enable_moe_block", [False])
        config.allow_only("num_kv_shared_layers", [0])
        super().read(config)
        config.allow_only("layer_types", [[FULL] * self.layers])
        (self.kv_heads, self.head_dim), self.scale = self.layer_heads[0], 1.0

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        return weights.scale(super().layer(weights, x, index), "layer_scalar", 1)

    def keys_and_values(self, weights: Weights, x: Value) -> list[Value]:
        if self.keys_are_values:
            k = v = weights.linear(x, "k_proj", self.kv_heads * self.head_dim, self.qkv_bias)
        else:
            k, v = super().keys_and_values(weights, x)
        return [k, weights.norm(v, None, self.eps, self.head_dim)]


class Gemma4DSpark(DSpark):
    architectures = ("Gemma4DSparkModel",)
    speculators_types = ()
    family = _Layers

    def read(self, config: Fields) -> None:
        if not isinstance(self.target.family, Gemma4):
            raise self.foreign(f"it reads the states of a Gemma 4, and this is a {self.target.spec.family}")
        super().read(config)
