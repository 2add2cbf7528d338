"""What mixes the tokens in each layer, in the words of a config's `layer_types`."""

from forerun.config.model_fields import Fields

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
"""A recurrence: a gated delta net, or Mamba-2."""


def layer_types(config: Fields, default: list[str], *others: str) -> list[str]:
    """The config's list, or else `default`. A layer has full attention or one of the `others`: by default it slides."""
    types, allowed = config.get("layer_types", default), (FULL, *(others or [SLIDING]))
    if not isinstance(types, list) or len(types) != len(default) or any(each not in allowed for each in types):
        raise config.invalid("layer_types", f"a list with {' or '.join(allowed)} for each of {len(default)} layers")
    return types


def periodic_types(config: Fields, layers: int, period: int, other: str = SLIDING) -> list[str]:
    """The same, where by default the last of every `period` layers has full attention."""
    return layer_types(config, [other if (index + 1) % period else FULL for index in range(layers)], other)
