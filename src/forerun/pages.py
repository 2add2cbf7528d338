"""Who holds which page of a cache, and which full pages can be found again by their text."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from forerun.step import PAGE_SLOTS


def page_digest(previous: bytes, tokens: Sequence[int], index: int) -> bytes:
    """Name page `index` of `tokens` and all before it, given the previous page's digest (empty for the first).

    The hash is cryptographic, so no request can be made to read the keys of another text.
    """
    page = array("q", tokens[index * PAGE_SLOTS : (index + 1) * PAGE_SLOTS])
    return hashlib.sha256(previous + page.tobytes()).digest()


class PagePool:
    """Reference-counted page numbers with a prefix cache. It holds no keys and values itself.

    A page is taken from those that were used and hold nothing of value, then from those never used (so that memory is
    touched only when needed), and last from the prefix cache, least recently used first.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._references: dict[int, int] = {}
        self._blank: list[int] = []
        self._first_untouched = 0
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._cached: dict[bytes, int] = {}
        # Also for a page whose twin is the cached one, so that its sequence's chain goes on.
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        """How many pages can be had, evictable cached ones included."""
        return self.count - len(self._references)

    def allocate(self, n: int) -> list[int]:
        """Take `n` pages. The caller checks `free` first."""
        if n > self.free:
            raise ValueError(f"{n} pages were asked for, but only {self.free} are free.")
        pages = [self._take() for _ in range(n)]
        for page in pages:
            self._references[page] = 1
        return pages

    def release(self, pages: Sequence[int]) -> None:
        """Drop one reference on each of a sequence's pages. Its later pages will be evicted before its earlier ones."""
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page]:
                continue
            del self._references[page]
            if self._cached.get(self._digests.get(page, b"")) == page:
                self._evictable[page] = None
            else:
                self._digests.pop(page, None)
                self._blank.append(page)

    def match(self, tokens: Sequence[int]) -> list[int]:
        """Take a reference on the cached full pages that begin `tokens`."""
        pages = []
        digest = b""
        for index in range(len(tokens) // PAGE_SLOTS):
            digest = page_digest(digest, tokens, index)
            page = self._cached.get(digest)
            if page is None:
                break
            self._evictable.pop(page, None)
            self._references[page] = self._references.get(page, 0) + 1
            pages.append(page)
        return pages

    def publish(self, tokens: Sequence[int], pages: Sequence[int], first_page: int, end_page: int) -> None:
        """Enter `pages[first_page:end_page]` in the prefix cache. They must be full, and never be written again."""
        if first_page >= end_page:
            return
        digest = self._digests.get(pages[first_page - 1], b"") if first_page else b""
        if not digest:
            for index in range(first_page):
                digest = page_digest(digest, tokens, index)
        for index in range(first_page, end_page):
            digest = page_digest(digest, tokens, index)
            self._digests[pages[index]] = digest
            self._cached.setdefault(digest, pages[index])

    def clear_cache(self) -> None:
        """Forget every cached prefix. Pages in use stay with their holders."""
        self._blank.extend(self._evictable)
        self._evictable.clear()
        self._cached.clear()
        self._digests.clear()

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self._first_untouched < self.count:
            self._first_untouched += 1
            return self._first_untouched - 1
        page, _ = self._evictable.popitem(last=False)
        del self._cached[self._digests.pop(page)]
        return page
