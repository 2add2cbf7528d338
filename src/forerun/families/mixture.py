"""The sizes of a mixture of experts, and the sigmoid router that several families share."""

from dataclasses import dataclass
from typing import NamedTuple

from forerun.config.model_fields import Fields
from forerun.ops.recording import Activation, Value, Weights

_MOST_EXPERTS = 4096

SIGMOID_ONLY = {"expert_gating_func": [0, 2], "expert_group_count": [0, 1]}
"""What the keys of a GGUF file may say about such a router."""


class Mixture(NamedTuple):
    experts: int
    chosen: int
    """How many of them each token uses."""
    width: int


@dataclass(frozen=True)
class SigmoidMixture:
    """DeepSeek-V3's routing (arXiv 2412.19437), where all experts are in one group."""

    experts: int
    chosen: int
    width: int
    bias: str | None
    """The tensor that changes which experts are chosen, but not their weights."""
    renormalize: bool
    eps: float
    factor: float

    def mix(self, weights: Weights, x: Value, inputs: Value, activation: Activation) -> Value:
        """The router reads `x`, and the experts read `inputs`."""
        routing = weights.route_by_sigmoid(x, "gate", self.experts, self.chosen, self.renormalize, self.bias, self.eps)
        return weights.experts(inputs, routing, self.width, activation) * self.factor


def read_mixture(config: Fields, width_key: str, chosen_key: str = "num_experts_per_tok") -> Mixture:
    given = (key for key in ("num_local_experts", "n_routed_experts") if config.get(key) is not None)
    experts_key = next(given, "num_experts")
    experts, chosen = config.size(experts_key, most=_MOST_EXPERTS), config.integer(chosen_key)
    if chosen > experts:
        raise config.invalid(chosen_key, f"at most {experts_key} ({experts})")
    return Mixture(experts, chosen, config.size(width_key))


def read_sigmoid_mixture(config: Fields, bias: str | None, eps: float = 1e-20) -> SigmoidMixture:
    config.allow_only("n_group", [1])
    config.allow_only("scoring_func", ["sigmoid"])
    renormalize, factor = config.flag("norm_topk_prob", True), config.number("routed_scaling_factor", 1)
    return SigmoidMixture(*read_mixture(config, "moe_intermediate_size"), bias, renormalize, eps, factor)


def sparse_layers(config: Fields, layers: int) -> list[bool]:
    """Whether each layer has experts, in the fields of Qwen's configs."""
    step, dense = config.integer("decoder_sparse_step", 1), config.integers("mlp_only_layers", [])
    return [(index + 1) % step == 0 and index not in dense for index in range(layers)]
