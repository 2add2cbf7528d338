"""A model's state for all its sequences: pages of keys and values, and slots of recurrent state."""

from collections.abc import Mapping, Sequence

import torch

from forerun.ops import Ops
from forerun.ops.state import KeyValues, Kind, State
from forerun.ops.types import Storage
from forerun.paging.layout import PAGE_SLOTS, CacheSizes
from forerun.runtime.batch import Segment
from forerun.runtime.spec import ModelSpec

SCRATCH_PAGES = 2


class KVCache:
    """Storage only: whoever runs the model decides which sequence holds which page and which slot."""

    def __init__(self, ops: Ops, spec: ModelSpec, sizes: CacheSizes, dtype: Storage) -> None:
        self._ops = ops
        self.sizes = sizes
        self.dtype = dtype
        self.state = allocate(ops, spec.body.state, sizes, dtype)
        self.scratch = allocate(ops, spec.body.state, CacheSizes(SCRATCH_PAGES, spec.window, SCRATCH_PAGES, 1), dtype)
        """Apart from the rest, for passes that are only timed."""

    def commit(self, segment: Segment, path: Sequence[int]) -> None:
        """Make text of the guesses that lie `path[i]` slots past the segment's text.

        That is all that rollback is: no later row sees what the other guesses left before it is overwritten.
        """
        if not path:
            return
        end = segment.start + len(segment.text)
        if moves := [(offset, place) for place, offset in enumerate(path) if offset != place]:
            for kind, pages in self.state.pages.items():
                table = segment.sliding_pages if kind.window else segment.pages
                slots = [end + offset for move in moves for offset in move]
                addresses = [table[slot // PAGE_SLOTS] * PAGE_SLOTS + slot % PAGE_SLOTS for slot in slots]
                self._ops.move(pages, addresses[::2], addresses[1::2])
        for recurrent, states in self.state.recurrent.items():
            assert segment.state, "a model with recurrent state needs a slot for each sequence"
            self._ops.advance(recurrent, states, segment.state, end, path)


def allocate(ops: Ops, kinds: Mapping[Kind, int] | Mapping[KeyValues, int], sizes: CacheSizes, dtype: Storage) -> State:
    """For this many layers of each kind."""
    pages, recurrent = {}, {}
    for kind, layers in kinds.items():
        if isinstance(kind, KeyValues):
            count = sizes.window_pages if kind.window else sizes.pages
            pages[kind] = ops.new_pages(kind, layers, count, getattr(torch, dtype))
        else:
            recurrent[kind] = ops.new_states(kind, layers, sizes.states, sizes.saved_states)
    return State(pages, recurrent)
