"""Rotary frequencies, and the ways in which configs stretch them to longer contexts."""

import math

import torch
from torch import Tensor

from forerun.config.model_fields import Fields
from forerun.ops.recording import Rotary


def read_rotary(config: Fields, head_dim: int, context: int) -> tuple[Rotary, int]:
    """The rotation, and the context that it reaches. `context` is the config's `max_position_embeddings`."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for fields in (config, rope):
        fields.allow_only("partial_rotary_factor", [1])
    config.allow_only("rope_interleaved", [False])
    for key in ("full_attention", "sliding_attention", "mrope_section"):
        rope.allow_only(key, [None])
    kind_key = "rope_type" if rope.get("rope_type") else "type"
    # Dynamic scaling begins only past max_position_embeddings, where the context ends.
    rope.allow_only(kind_key, ["default", "dynamic", "linear", "llama3", "yarn"])

    theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
    frequencies = 1 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    original_key = "original_max_position_embeddings"
    original = config.integer(original_key, rope.integer(original_key, context))
    match rope.get(kind_key):
        case "linear":
            return _rotary(frequencies / rope.number("factor")), context
        case "llama3":
            return _rotary(_llama3(frequencies, rope, original)), context
        case "yarn":
            if theta == 1:  # YaRN takes logarithms to this base
                raise (rope if rope.get("rope_theta") else config).invalid("rope_theta", "other than 1 under YaRN")
            factor = rope.number("factor", context / original)
            rotary = _rotary(_yarn(frequencies, rope, original, theta, factor), _yarn_gain(rope, factor))
            return rotary, max(context, int(original * factor))
    return _rotary(frequencies), context


def _rotary(frequencies: Tensor, gain: float = 1.0) -> Rotary:
    return Rotary(tuple(frequencies.tolist()), gain)


def _slow_down(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    """Divides each frequency by `factor` where its share is 1 or more, not at all where 0 or less."""
    return torch.lerp(frequencies, frequencies / factor, share.clamp(0, 1))


def _llama3(frequencies: Tensor, rope: Fields, original: int) -> Tensor:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = frequencies * original / math.tau
    return _slow_down(frequencies, rope.number("factor"), (high - turns) / max(high - low, 1e-9))


def _yarn(frequencies: Tensor, rope: Fields, original: int, theta: float, factor: float) -> Tensor:
    """arXiv 2309.00071."""

    def index_that_turns(times: float) -> float:
        return len(frequencies) * math.log(original / (times * math.tau), theta)

    first, last = index_that_turns(rope.number("beta_fast", 32)), index_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    return _slow_down(frequencies, factor, (torch.arange(len(frequencies)) - first) / ((last - first) or 1e-3))


def _yarn_gain(rope: Fields, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return rope.number("attention_factor", gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim")))
    return rope.number("attention_factor", gain(1))
