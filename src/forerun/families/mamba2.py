"""The Mamba-2 mixer (arXiv 2405.21060), which several families have in place of attention in most layers."""

import math
from dataclasses import dataclass, replace

from forerun.config.model_fields import Fields
from forerun.families.base import MOST_CONV_WIDTH, MOST_HEAD_DIM, MOST_HEADS
from forerun.families.layer_types import FULL, LINEAR
from forerun.ops.recording import Value, Weights
from forerun.ops.spans import CannotSplit

_OLDER_TYPES = {"attention": FULL, "mamba": LINEAR}
_NO_LIMIT = [[0, math.inf], [0, {"__float__": "Infinity"}]]  # as transformers 4 and 5 save it


@dataclass(frozen=True)
class Mamba2:
    heads: int
    groups: int
    """The heads of a group share their B and C, and a norm."""
    head_dim: int
    state_size: int
    conv_width: int
    conv_bias: bool
    bias: bool

    @classmethod
    def read(
        cls,
        config: Fields,
        *,
        heads: str,
        groups: str,
        head_dim: str,
        state_size: str,
        conv_width: str,
        conv_bias: str,
        bias: str,
    ) -> "Mamba2":
        """Each family has its own names for the fields."""
        for key in ("time_step_limit", "mamba_dt_limit"):
            config.allow_only(key, _NO_LIMIT)
        if config.size(heads, most=MOST_HEADS) % config.integer(groups):
            raise config.invalid(groups, f"a divisor of {heads} ({config.get(heads)})")
        return cls(
            config.size(heads),
            config.size(groups),
            config.size(head_dim, most=MOST_HEAD_DIM),
            config.size(state_size, most=MOST_HEAD_DIM),
            config.size(conv_width, least=2, most=MOST_CONV_WIDTH),
            config.flag(conv_bias, True),
            config.flag(bias),
        )

    def mix(self, weights: Weights, x: Value, eps: float) -> Value:
        if self.groups > 1 and self.groups % weights.rank.count:
            raise CannotSplit(f"the {self.groups} groups of Mamba-2 heads")
        values, keys = weights.rank.heads(self.heads, self.groups, self.head_dim, self.state_size)
        widths = values, values + keys + keys, values.per_head(self.head_dim)
        gate, inputs, step = weights.linear(x, "in_proj", widths[0] + widths[1] + widths[2], self.bias).split(*widths)
        convolved = weights.convolve(inputs, "conv1d", self.conv_width, self.conv_bias).apply("silu")
        v, b, c = convolved.split(values, keys, keys)
        y = weights.selective_scan(c, b, v, step, self.state_size, ("A_log", "dt_bias", "D")) * gate.apply("silu")
        if self.groups == 1:
            y = weights.norm(y, "norm", eps)
        else:
            y = weights.scale(weights.norm(y, None, eps, values.whole // self.groups), "norm.weight", values)
        return weights.linear(y, "out_proj", x.span, self.bias)


def with_current_types(config: Fields) -> Fields:
    """The config with today's words for its layers, under `layer_types`."""
    types = config.get("layer_types", config.get("layers_block_type"))
    if isinstance(types, list):
        types = [_OLDER_TYPES.get(str(each), each) for each in types]
    return replace(config, values=config.values | {"layer_types": types})
