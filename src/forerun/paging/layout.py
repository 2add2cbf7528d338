"""How a KV cache is divided into pages and slots of state. Paging hands them out, and the back ends fill them."""

from typing import NamedTuple

PAGE_SLOTS = 16
"""Tokens in one page of the cache."""


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


class CacheSizes(NamedTuple):
    """The pools of a model's cache. Each kind of layer draws on its own."""

    pages: int
    """For layers that attend to the whole text. A model without such layers still counts its texts in them."""
    window: int | None = None
    """How many positions the sliding layers see, if there are any."""
    window_pages: int = 0
    states: int = 0
    """Slots for the recurrent state of running sequences, numbered from 0. A model without such state has none."""
    saved_states: int = 0
    """Slots for states that the prefix cache keeps, numbered on from `states`."""


class StateSlots(NamedTuple):
    """Where a sequence's recurrent state lies in one step. A text's first token starts from an empty state."""

    own: int
    restore: int = -1
    """The saved state to go on from, in place of what `own` holds. The step must then read some text."""
    save: int = -1
    """The slot that receives the state of the first `save_at` tokens, if this step commits the token after them."""
    save_at: int = -1
