"""The modules for multi-token prediction that Qwen3.5 and Qwen4 keep in their own checkpoints."""

from functools import partial

import torch

from forerun.checkpoints.readers import open_tensors
from forerun.checkpoints.tensors import TensorSource
from forerun.config.model_fields import Fields
from forerun.drafters.published.base import Published
from forerun.drafters.published.stepwise import StepwiseDrafter
from forerun.drafters.published.target import Target
from forerun.families.layer_types import FULL
from forerun.families.qwen3_5 import Qwen35
from forerun.families.qwen4 import INDEXED, Qwen4
from forerun.ops.program import Program
from forerun.ops.recording import Value, Weights, join, record


class MultiToken(Published):
    name, title, methods = "mtp", "multi-token module", ("mtp",)
    drafter = StepwiseDrafter

    @classmethod
    def is_built_into(cls, target: Target) -> bool:
        """The config does not tell: transformers drops the module's weights from a fine-tune, and keeps its field."""
        family = target.family
        if not isinstance(family, Qwen35) or isinstance(family, Qwen4) != cls.reads_streams:
            return False
        if FULL not in family.layer_types:
            return False
        return open_tensors(target.checkpoint, torch.float32).holds("mtp.pre_fc_norm_hidden.weight")

    def read(self, config: Fields) -> None:
        text = config.section("text_config") if config.get("text_config") else config
        text.allow_only("mtp_num_hidden_layers", [1])
        text.allow_only("mtp_use_dedicated_embeddings", [False])
        assert isinstance(self.target.family, Qwen35)
        self.layers = self.target.family
        self.taps = (self.layers.layers,)

    def record(self, tensors: TensorSource) -> dict[str, Program]:
        width, target = self.layers.hidden_size, self.target
        return {
            "features": record(lambda _, x: target.last_norm(x), width),
            "body": record(self.body, width),
            "head": record(lambda _, x: target.logits(x), width),
        }

    def body(self, weights: Weights, x: Value) -> Value:
        layers, module = self.layers, weights["mtp"]
        token = layers.norm(module, self.target.embed(weights), "pre_fc_norm_embedding")
        (x,) = module.project_joined([token, layers.norm(module, x, "pre_fc_norm_hidden")], {"fc": x.span})
        return layers.norm(module, layers.layer(module["layers.0"], x, layers.layer_types.index(FULL)), "norm")


class Qwen4MultiToken(MultiToken):
    """It takes the target's streams before they are mixed, and hands its own to the next depth in the same way."""

    reads_streams = True
    layers: Qwen4

    def read(self, config: Fields) -> None:
        super().read(config)
        text = config.section("text_config") if config.get("text_config") else config
        indexed = [[name] for name in INDEXED]
        text.allow_only("num_mtp_layers", [1])
        text.allow_only("mtp_layer_types", indexed)
        text.section("mtp").allow_only("layer_types", indexed)

    def record(self, tensors: TensorSource) -> dict[str, Program]:
        width = self.target.spec.tap_width
        return {
            "features": record(lambda _, x: x, width),
            "body": record(partial(self.body, is_joined=tensors.holds("mtp.fc.weight")), width),
            "head": record(self.head, width),
        }

    def body(self, weights: Weights, x: Value, is_joined: bool = False) -> Value:
        """llama.cpp's converter joins the two projections into one."""
        layers, module, width = self.layers, weights["mtp"], self.layers.hidden_size
        token = layers.norm(module, self.target.embed(weights), "pre_fc_norm_embedding")
        streams = layers.split_streams(layers.norm_streams(module, x, "pre_fc_norm_hidden"))
        if is_joined:
            streams = [module.project_joined([token, stream], {"fc": width})[0] for stream in streams]
        else:
            token = module.linear(token, "fc_embedding", width)
            streams = [token + module.linear(stream, "fc_hidden", width) for stream in streams]
        return layers.layer(module["layers.0"], join(streams), layers.layer_types.index(FULL))

    def head(self, weights: Weights, x: Value) -> Value:
        (mixed,) = self.layers.mix(weights["mtp.hyper_connection_mixer"], x)
        return self.target.logits(mixed)
