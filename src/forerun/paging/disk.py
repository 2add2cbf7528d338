"""Which entries of a text go to the prefix cache on disk, and which come back from it."""

import time
from collections import deque

from forerun.paging.digests import Digests
from forerun.paging.layout import PAGE_SLOTS
from forerun.paging.pool import Pool
from forerun.paging.pools import Disk, Pools

_AT_ONCE = 8  # entries, which several threads read


class TextOnDisk:
    """The part of an `Allocation` that deals with the disk.

    A prompt is kept while it is read. The answer is kept when it has ended, so that decoding writes nothing, and of its
    recurrent states only the last.
    """

    def __init__(self, pools: Pools, disk: Disk) -> None:
        self._pools = pools
        self._disk = disk
        self._missing: deque[tuple[Pool, bytes]] = deque()
        self._opened_at = self._start = self._prompt_length = self._kept_pages = 0

    def open(self, computed: int, prompt_length: int) -> None:
        self._opened_at, self._kept_pages = time.time_ns(), 0
        self._start, self._prompt_length = computed, prompt_length

    def advance(self, digests: Digests, before: int, computed: int) -> None:
        pages = (computed - 1) // PAGE_SLOTS  # A state is saved only with the token after it.
        if before < self._prompt_length and pages > self._kept_pages:
            self._keep(digests, self._kept_pages, pages, self._opened_at)
            self._kept_pages = pages

    def close(self, digests: Digests, computed: int) -> None:
        if computed > self._start:
            self._keep(digests, 0, computed // PAGE_SLOTS, time.time_ns())

    def look_up(self, digests: Digests, pages: int) -> None:
        """Find what the disk has, and memory lacks, of the longest prefix within these pages."""
        pools = self._pools
        matched, usable = pools.match(
            digests.span(0, pages), lambda pool, digest: digest in pool or self._disk.has(pool, digest)
        )
        # Pages past the usable ones show where two prompts part, which is where a state gets saved.
        spans = {pools.pages: (0, matched)}
        if pools.sizes.window is not None:
            spans[pools.window_pages] = pools.first_visible_page(usable * PAGE_SLOTS), usable
        if pools.sizes.states and usable:
            spans[pools.saved_states] = usable - 1, usable
        self._missing.clear()
        for pool, span in spans.items():
            at_hand = [digest for digest in digests.span(*span) if digest in pool]
            pool.release(pool.share(at_hand))  # or else they might be evicted to make room for the others
            self._missing += [(pool, digest) for digest in digests.span(*span) if digest not in pool]

    def restore(self, deadline: float) -> bool:
        """Move what was found into the prefix cache in memory. False if the deadline came first."""
        while self._missing and time.monotonic() < deadline:
            batch = [self._missing.popleft() for _ in range(min(_AT_ONCE, len(self._missing)))]
            taken = [(pool, digest, pool.allocate(1)[0]) for pool, digest in batch if digest not in pool and pool.free]
            for (pool, digest, entry), is_whole in zip(taken, self._disk.load(taken), strict=True):
                if is_whole:
                    pool.publish(digest, entry)
                pool.release([entry])
        return not self._missing

    def _keep(self, digests: Digests, first: int, end: int, used_at: int) -> None:
        """Each page counts as a microsecond older than the one before, so that a full disk drops a text's end first."""
        pools = self._pools
        cached = [pool for pool in (pools.pages, pools.window_pages, pools.saved_states) if pool.count]
        self._disk.keep(cached, {digests[page]: used_at - 1000 * page for page in range(first, end)})
