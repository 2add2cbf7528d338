"""Rotary frequencies, and the ways in which configs stretch them to longer contexts."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from forerun.config.model_fields import Fields
from forerun.families.layer_types import FULL, SLIDING
from forerun.ops.recording import Rotary

_KINDS = ["default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn"]
_MOST_POSITIONS = 2**62


def read_rotary(config: Fields, head_dim: int, partial: bool = False) -> Rotary:
    """`partial` says that the family lets a config turn only the first part of each head.

    A multimodal rotation (`mrope_section`) needs nothing more, since text has the same position on all of its axes.
    """
    rope, context = rope_section(config), _positions(config)
    config.allow_only("rope_interleaved", [False])
    for key in (FULL, SLIDING, "short_mscale", "long_mscale"):
        rope.allow_only(key, [None])
    rope.allow_only(_kind_key(rope), _KINDS)
    kind = rope.get(_kind_key(rope))
    turned = _turned(config if rope.get("partial_rotary_factor") is None else rope, head_dim, partial, kind)
    width = head_dim if kind == "proportional" else turned
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
    frequencies = 1 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    original = _original_positions(config, rope)
    match kind:
        case "linear":
            return _rotary(frequencies / rope.number("factor"))
        case "proportional":  # pairs as in a whole head, of which the slow ones stand still
            frequencies[turned // 2 :] = 0
            return _rotary(frequencies / rope.number("factor", 1))
        case "llama3":
            return _rotary(_llama3(frequencies, rope, original))
        case "longrope":
            return _longrope(frequencies, rope, original, context)
        case "yarn":
            if theta == 1:  # YaRN takes logarithms to this base
                raise (rope if rope.get("rope_theta") else config).invalid("rope_theta", "other than 1 under YaRN")
            rope.allow_only("extrapolation_factor", [1])
            factor = rope.number("factor", context / original)
            return _rotary(_yarn(frequencies, rope, original, theta, factor), _yarn_gain(rope, factor))
    # Dynamic scaling begins only past max_position_embeddings, where the context ends.
    return _rotary(frequencies)


def read_context(config: Fields) -> int:
    """The config's `max_position_embeddings`, or as far as YaRN reaches beyond that."""
    rope, context = rope_section(config), _positions(config)
    rope = rope.section(FULL) if rope.get(FULL) else rope
    if rope.get(_kind_key(rope)) != "yarn":
        return context
    original = _original_positions(config, rope)
    return max(context, int(min(original * rope.number("factor", context / original), _MOST_POSITIONS)))


def of_layer_type(config: Fields, layer_type: str, sliding_theta: float) -> Fields:
    """The config as one type of layer sees it. Parameters that name no type are those of the full layers."""
    rope = config.section("rope_parameters")
    typed = FULL in rope.values or SLIDING in rope.values
    if layer_type == SLIDING:
        own = {"rope_theta": sliding_theta} | rope.section(SLIDING).values
    else:
        own = (rope.section(FULL) if typed else rope).values | config.section("rope_scaling").values
    return replace(config, values=config.values | {"rope_parameters": own, "rope_scaling": None})


def rope_section(config: Fields) -> Fields:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def _kind_key(rope: Fields) -> str:
    return "rope_type" if rope.get("rope_type") else "type"


def _positions(config: Fields) -> int:
    return config.size("max_position_embeddings", most=_MOST_POSITIONS)


def _original_positions(config: Fields, rope: Fields) -> int:
    key = "original_max_position_embeddings"
    return (rope if config.get(key) is None else config).size(key, _positions(config), most=_MOST_POSITIONS)


def _turned(fields: Fields, head_dim: int, partial: bool, kind: str | None) -> int:
    """How many elements of a head are turned."""
    key = "partial_rotary_factor"
    if not partial and kind != "proportional":
        fields.allow_only(key, [1])
    share = fields.number(key, 1)
    turned = int(head_dim * min(share, 1))
    if share > 1 or turned < 2 or (turned % 2 and kind != "proportional"):
        raise fields.invalid(key, f"a share of head_dim ({head_dim}) that makes whole pairs")
    return turned


def _rotary(frequencies: Tensor, gain: float = 1.0) -> Rotary:
    return Rotary(tuple(frequencies.tolist()), gain)


def _slow_down(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    """Divides each frequency by `factor` where its share is 1 or more, not at all where 0 or less."""
    return torch.lerp(frequencies, frequencies / factor, share.clamp(0, 1))


def _llama3(frequencies: Tensor, rope: Fields, original: int) -> Tensor:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = frequencies * original / math.tau
    return _slow_down(frequencies, rope.number("factor"), (high - turns) / max(high - low, 1e-9))


def _longrope(frequencies: Tensor, rope: Fields, original: int, context: int) -> Rotary:
    """arXiv 2402.13753. A text that is longer than the original context takes the long factors at all positions."""
    factors = (rope.numbers(key, len(frequencies)) for key in ("short_factor", "long_factor"))
    short, long = (tuple((frequencies / torch.tensor(each)).tolist()) for each in factors)
    stretch = max(rope.number("factor", context / original), 1)
    gain = rope.number("attention_factor", math.sqrt(1 + math.log(stretch, max(original, 2))))
    return Rotary(short, gain) if short == long else Rotary(short, gain, long, original)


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
    """`attn_factor` and `apply_yarn_scaling` are vLLM's. transformers ignores them, but models are made for them."""

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    own = gain(1) if rope.flag("apply_yarn_scaling", True) else 1
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        own = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    return rope.number("attention_factor", own * rope.number("attn_factor", 1))
