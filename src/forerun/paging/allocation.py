"""What one sequence holds in all the pools of a cache."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence

from forerun.config.scope import Scope
from forerun.paging.digests import Digests
from forerun.paging.disk import TextOnDisk
from forerun.paging.layout import PAGE_SLOTS, StateSlots, pages_for
from forerun.paging.pool import Pool
from forerun.paging.pools import Pools
from forerun.paging.states import HeldStates


class Allocation:
    """The pages and states of a text that only grows.

    After `open`, each pass is `cover`, then `tables` and `state_slots`, then `advance` once it has run. After `close`
    it holds nothing, and may be opened again.
    """

    def __init__(self, pools: Pools, tokens: list[int], scope: Scope) -> None:
        """The owner appends to `tokens`."""
        self.computed = 0
        """How many of the tokens the cache holds."""
        self._pools = pools
        self._tokens = tokens
        self._scope = scope
        self.is_long = len(tokens) > pools.short_context
        """Whether its keys are those of a long text, under LongRoPE. Only `close` changes that."""
        self._digests = Digests(tokens, scope, self.is_long)
        self._sliding = pools.sizes.window is not None
        self._pages, self._window_pages = array("q"), array("q")
        self._tables = [(pools.pages, self._pages)]
        if self._sliding:
            self._tables.append((pools.window_pages, self._window_pages))
        self._returned = 0  # How many leading entries of `_window_pages` fell out of the window, and are 0.
        self._states = HeldStates(pools, self._digests)
        self._on_disk = pools.disk and TextOnDisk(pools, pools.disk)

    def open(self, reuse: bool = True) -> None:
        """Start from the longest prefix in the cache, or without `reuse` from nothing."""
        pools = self._pools
        reusable = self._reusable_pages if reuse and pools.caching else 0
        matched, usable = pools.match(self._digests.span(0, reusable))
        self.computed = usable * PAGE_SLOTS
        self._pages.fromlist(pools.pages.share(self._digests.span(0, usable)))
        if self._sliding:
            self._returned = pools.first_visible_page(self.computed)
            visible = pools.window_pages.share(self._digests.span(self._returned, usable))
            self._window_pages.fromlist([0] * self._returned + visible)
        if pools.sizes.states:
            self._states.open(self.computed, matched * PAGE_SLOTS, len(self._tokens))
        if self._on_disk:
            self._on_disk.open(self.computed, len(self._tokens))

    def restore(self, deadline: float = math.inf, resume: bool = False) -> bool:
        """Straight after `open`: start from a longer prefix instead, if the disk has one.

        False if reading it would last past the deadline. Then `close`, and later `open` again and `resume`.
        """
        if not self._on_disk:
            return True
        if not resume:
            self._on_disk.look_up(self._digests, self._reusable_pages)
        if is_done := self._on_disk.restore(deadline):
            self.close()
            self.open()
        return is_done

    def close(self) -> None:
        if self._on_disk:
            self._on_disk.close(self._digests, self.computed)
        for pool, entries in self.held().items():
            pool.release(entries)
        del self._pages[:], self._window_pages[:]
        self.computed = self._returned = 0
        if self.is_stale:
            self.is_long, self._digests = True, Digests(self._tokens, self._scope, is_long=True)
        self._states = HeldStates(self._pools, self._digests)

    @property
    def is_stale(self) -> bool:
        """Whether the text has outgrown the short context for which its keys were computed."""
        return not self.is_long and len(self._tokens) > self._pools.short_context

    def guesses_within(self, count: int) -> int:
        """At most `count`, and so few that no chain of them outgrows a short context."""
        return count if self.is_long else min(count, self._pools.short_context - len(self._tokens))

    def held(self) -> dict[Pool, Sequence[int]]:
        pools = self._pools
        return {
            pools.pages: self._pages,
            pools.window_pages: self._window_pages[self._returned :],
            **self._states.held(),
        }

    def shared_prefix(self, other: "Allocation") -> int:
        """How many of its tokens it would have from the cache, had that all of `other`'s too."""
        pages = range(self.computed // PAGE_SLOTS, min(self._reusable_pages, len(other._tokens) // PAGE_SLOTS))

        def differs(page: int) -> bool:
            return self._digests[page] != other._digests[page]

        if not pages or differs(pages[0]):  # The usual case, for which the rest need not be hashed.
            return self.computed
        return self.computed + PAGE_SLOTS * bisect_left(pages, True, key=differs)

    @property
    def missing_pages(self) -> int:
        """How many more pages the whole text takes."""
        return max(pages_for(len(self._tokens)) - len(self._pages), 0)

    @property
    def missing_window_pages(self) -> int:
        """How many more window pages it may come to keep between passes, while it reads the rest of the text."""
        window = self._pools.sizes.window
        if window is None:
            return 0
        most = min(pages_for(len(self._tokens)), pages_for(window) + 1)
        return max(most - (len(self._window_pages) - self._returned), 0)

    @property
    def has_next_slot(self) -> bool:
        """Whether the last page that it has computed has room for another token, so that it need not `cover` that."""
        return self.computed % PAGE_SLOTS > 0

    def reserve_text(self) -> None:
        """Take the `missing_pages`. Window pages are still taken pass by pass."""
        self._pages.fromlist(self._pools.pages.allocate(self.missing_pages))

    def capacity(self, sharers: int = 1) -> int:
        """How many slots it could `cover` with its part of the free pages, were they split among `sharers`."""
        if self._pools.sizes.states and not self._states.available:
            return 0
        pages = len(self._pages) + self._pools.pages.free // sharers
        if self._sliding:
            pages = min(pages, len(self._window_pages) + self._pools.window_pages.free // sharers)
        return PAGE_SLOTS * pages

    def cover(self, slots: int) -> None:
        """Take what a pass needs to write up to `slots`, which must be within its `capacity`."""
        if self._pools.sizes.states:
            self._states.take_own()
        for pool, table in self._tables:
            if len(table) * PAGE_SLOTS < slots:
                table.fromlist(pool.allocate(pages_for(slots) - len(table)))

    def tables(self, slots: int) -> tuple[Sequence[int], Sequence[int] | None]:
        """The pages and the window pages of the first `slots`."""
        count = pages_for(slots)
        return self._pages[:count], self._window_pages[:count] if self._sliding else None

    def state_slots(self, count: int, spare: int = 0) -> StateSlots | None:
        """For a pass that commits the next `count` tokens and up to `spare` guesses. Ask once for each pass."""
        if not self._pools.sizes.states:
            return None
        return self._states.plan(self.computed, self.computed + count, spare)

    def advance(self, computed: int) -> None:
        """Note that the cache now holds this many tokens. Publish what is complete; return what no row will read."""
        pools = self._pools
        if pools.caching and computed // PAGE_SLOTS > self.computed // PAGE_SLOTS:
            for page in range(self.computed // PAGE_SLOTS, computed // PAGE_SLOTS):
                for pool, table in self._tables:
                    pool.publish(self._digests[page], table[page])
        if self._sliding:
            for page in range(self._returned, pools.first_visible_page(computed)):
                pools.window_pages.release([self._window_pages[page]])
                self._window_pages[page] = 0
                self._returned += 1
        if pools.sizes.states:
            self._states.advance(computed)
        if self._on_disk:
            self._on_disk.advance(self._digests, self.computed, computed)
        self.computed = computed

    def trim(self) -> None:
        """Return the pages past the computed tokens, which a tree was lent."""
        kept = pages_for(self.computed)
        for pool, table in self._tables:
            pool.release(table[kept:])
            del table[kept:]

    @property
    def _reusable_pages(self) -> int:
        """The last token is always computed, since its logits give the next."""
        return max(len(self._tokens) - 1, 0) // PAGE_SLOTS
