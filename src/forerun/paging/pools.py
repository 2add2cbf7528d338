"""The pools of one model's cache, and the prefixes that all of them together can serve."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from forerun.paging.layout import PAGE_SLOTS, CacheSizes
from forerun.paging.pool import Pool


class Disk(Protocol):
    """Where cached entries outlast the process. It never raises."""

    def has(self, pool: Pool, digest: bytes) -> bool: ...

    def load(self, entries: Sequence[tuple[Pool, bytes, int]]) -> list[bool]:
        """Fill entries that the caller holds, each with its digest's. False for one that is gone or damaged."""

    def keep(self, pools: Sequence[Pool], used_at: Mapping[bytes, int]) -> None:
        """Note when these digests were used, and soon write what the pools have of them. It returns at once."""


class Pools:
    """One pool for each kind of layer. A pool that the model has no use for is empty."""

    def __init__(
        self, sizes: CacheSizes, caching: bool, short_context: int | None = None, disk: Disk | None = None
    ) -> None:
        self.sizes = sizes
        self.disk = disk
        self.short_context = short_context or sys.maxsize
        """Under LongRoPE, texts of more tokens than this have other keys than shorter ones, at every position."""
        self.caching = caching and (sizes.saved_states > 0 or not sizes.states)
        """Whether a prefix can be found again. Keys are of no use without the recurrent state that goes with them."""
        self.pages = Pool(sizes.pages)
        self.window_pages = Pool(sizes.window_pages, "window pages")
        self.states = Pool(sizes.states, "state slots")
        self.saved_states = Pool(sizes.saved_states, "saved states", first=sizes.states)

    def __iter__(self) -> Iterator[Pool]:
        return iter((self.pages, self.window_pages, self.states, self.saved_states))

    @property
    def fullest(self) -> Pool:
        """The pool of pages with the largest share in use."""
        return max(self.pages, self.window_pages, key=lambda pool: pool.used / max(pool.count, 1))

    def first_visible_page(self, position: int) -> int:
        """The first page that a sliding layer reads for a row at `position`."""
        window = self.sizes.window
        return 0 if window is None else max(position - window + 1, 0) // PAGE_SLOTS

    def match(
        self, digests: Iterable[bytes], has: Callable[[Pool, bytes], bool] = Pool.__contains__
    ) -> tuple[int, int]:
        """How many leading pages of a text are cached, and after how many of them every kind of layer can go on."""
        matched = usable = 0
        window_from = 0  # The window's pages are cached from this one up to `matched`.
        for digest in digests:
            if not has(self.pages, digest):
                break
            matched += 1
            if self.sizes.window is not None and not has(self.window_pages, digest):
                window_from = matched
            has_state = not self.sizes.states or has(self.saved_states, digest)
            if has_state and window_from <= self.first_visible_page(matched * PAGE_SLOTS):
                usable = matched
        return matched, usable

    def clear_cache(self) -> None:
        """Forget every cached prefix. What is in use stays with its holders."""
        for pool in self:
            pool.clear_cache()
