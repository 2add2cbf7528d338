"""The module for multi-token prediction that Qwen3.5 keeps in its own checkpoint."""

import torch

from forerun.checkpoints.readers import open_tensors
from forerun.checkpoints.tensors import TensorSource
from forerun.config.model_fields import Fields
from forerun.drafters.published.base import Published
from forerun.drafters.published.stepwise import StepwiseDrafter
from forerun.drafters.published.target import Target
from forerun.families.layer_types import FULL
from forerun.families.qwen3_5 import Qwen35
from forerun.ops.program import Program
from forerun.ops.recording import Value, Weights, record


class MultiToken(Published):
    name, title, methods = "mtp", "multi-token module", ("mtp",)
    drafter = StepwiseDrafter

    @classmethod
    def is_built_into(cls, target: Target) -> bool:
        """The config does not tell: transformers drops the module's weights from a fine-tune, and keeps its field."""
        if not isinstance(target.family, Qwen35) or FULL not in target.family.layer_types:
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
