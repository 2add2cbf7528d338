"""The paged cache of keys and values."""

from collections.abc import Sequence

import torch

from forerun.ops import Ops
from forerun.ops.types import Storage
from forerun.runtime.spec import ModelSpec
from forerun.step import PAGE_SLOTS


class KVCache:
    """Storage only: whoever runs the model decides which sequence holds which page."""

    def __init__(self, ops: Ops, spec: ModelSpec, pages: int, dtype: Storage) -> None:
        self._ops = ops
        self.page_bytes = spec.page_bytes(dtype)
        self.pages = ops.new_pages(spec.layers, pages, spec.kv_heads, spec.head_dim, getattr(torch, dtype))
        self.scratch = ops.new_pages(spec.layers, 1, spec.kv_heads, spec.head_dim, getattr(torch, dtype))
        """A page apart, for passes that are only timed."""

    def commit(self, pages: Sequence[int], end: int, path: Sequence[int]) -> None:
        """Make text of the guesses that lie `path[i]` slots past a text of `end` tokens.

        That is all that rollback is: no later row sees the other guesses' slots before it overwrites them.
        """

        def address(offset: int) -> int:
            page, slot = divmod(end + offset, PAGE_SLOTS)
            return pages[page] * PAGE_SLOTS + slot

        moves = [(address(offset), address(place)) for place, offset in enumerate(path) if offset != place]
        if moves:
            self._ops.move(self.pages, [source for source, _ in moves], [place for _, place in moves])
