"""The sizes of a mixture of experts."""

from typing import NamedTuple

from forerun.config.model_fields import Fields

_MOST_EXPERTS = 4096


class Mixture(NamedTuple):
    experts: int
    chosen: int
    """How many of them each token uses."""
    width: int


def read_mixture(config: Fields, width_key: str, chosen_key: str = "num_experts_per_tok") -> Mixture:
    experts_key = "num_experts" if config.get("num_local_experts") is None else "num_local_experts"
    experts, chosen = config.size(experts_key, most=_MOST_EXPERTS), config.integer(chosen_key)
    if chosen > experts:
        raise config.invalid(chosen_key, f"at most {experts_key} ({experts})")
    return Mixture(experts, chosen, config.size(width_key))
