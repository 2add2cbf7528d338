"""What a draft model has in its cache for one sequence."""

from collections.abc import Sequence

from forerun.pages import PagePool
from forerun.runtime.batch import Guess, Segment
from forerun.runtime.cache import KVCache
from forerun.speculation.tree import Path, Token
from forerun.step import MAX_GUESSES, PAGE_SLOTS, pages_for


class DraftContext:
    """A text that only grows, and a tree of guesses after it that lasts one step. All in the draft model's tokens."""

    def __init__(self, text: list[Token], pool: PagePool, cache: KVCache, share_prefix: bool) -> None:
        self.text = text
        self._pool = pool
        self._cache = cache
        self._share_prefix = share_prefix
        self._pages = pool.match(text[:-1]) if share_prefix else []
        self._published = len(self._pages)
        self._cached = len(self._pages) * PAGE_SLOTS
        self._ancestries: dict[Path, int] = {}
        self._slots = 0

    @property
    def unread(self) -> int:
        return len(self.text) - self._cached

    def reserve(self) -> bool:
        """Take pages for the text and a whole tree, if there are enough."""
        missing = pages_for(len(self.text) + MAX_GUESSES) - len(self._pages)
        if missing > self._pool.free:
            return False
        self._pages += self._pool.allocate(max(missing, 0))
        return True

    def read(self, count: int) -> Segment:
        """The next rows of the text. The caller must run them."""
        start, self._cached = self._cached, self._cached + count
        return Segment(self._pages, start, self.text[start : self._cached])

    def reach(self, paths: Sequence[Path], positions: int) -> tuple[Segment, list[int | None]]:
        """The rows that the caller must run to predict after each path, and for each path the one that does so.

        A path gets None if it lies past the model's `positions` or the tree's slots are used up.
        """
        text = self.read(self.unread)
        guesses: list[Guess] = []
        rows: dict[Path, int] = {(): len(text.text) - 1} if text.text else {}
        for path in paths:
            if len(self.text) + len(path) > positions:
                continue
            for depth in range(1, len(path) + 1):
                node = path[:depth]
                wanted = node not in (rows if node == path else self._ancestries)
                if wanted and self._slots < MAX_GUESSES:
                    self._ancestries[node] = self._ancestries.get(node[:-1], 0) | 1 << self._slots
                    self._slots += 1
                    rows[node] = len(text.text) + len(guesses)
                    guesses.append(Guess(node[-1], self._ancestries[node]))
        return text._replace(guesses=guesses), [rows.get(path) for path in paths]

    def extend(self, tokens: Sequence[Token]) -> None:
        """Add to the text, keep the guesses that it bears out, and forget the others."""
        kept = 0  # never the last token, whose row will be needed for the root's logits
        while kept < len(tokens) - 1 and tuple(tokens[: kept + 1]) in self._ancestries:
            kept += 1
        if kept:
            ancestry = self._ancestries[tuple(tokens[:kept])]
            self._cache.commit(self._pages, self._cached, [slot for slot in range(self._slots) if ancestry >> slot & 1])
            self._cached += kept
        self.text += tokens
        self._ancestries.clear()
        self._slots = 0
        if self._share_prefix:
            first, self._published = self._published, self._cached // PAGE_SLOTS
            self._pool.publish(self.text, self._pages, first, self._published)

    def close(self) -> None:
        self._pool.release(self._pages)
        self._pages = []
