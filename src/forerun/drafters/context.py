"""What a draft model has in its cache for one sequence."""

from collections.abc import Sequence

from forerun.paging import Allocation, Pools
from forerun.runtime.batch import Guess, Segment
from forerun.runtime.cache import Cache
from forerun.speculation.tree import Path, Token
from forerun.step import MAX_GUESSES


class DraftContext:
    """A text that only grows, and a tree of guesses after it that lasts one step. All in the draft model's tokens."""

    def __init__(self, text: list[Token], pools: Pools, cache: Cache) -> None:
        self.text = text
        self._cache = cache
        self._recurrent = pools.sizes.states > 0
        self._allocation = Allocation(pools, text)
        self._allocation.open()
        self._cached = self._allocation.computed  # Ahead of the allocation by the rows that were last handed out.
        self._ancestries: dict[Path, int] = {}
        self._slots = 0

    @property
    def unread(self) -> int:
        return len(self.text) - self._cached

    def reserve(self) -> bool:
        """Take a state slot, and pages for the text and a whole tree, if there are enough."""
        if self._recurrent and not self.text:  # only a first token of text clears what another left in the slot
            return False
        slots = len(self.text) + MAX_GUESSES
        if slots > self._allocation.capacity():
            return False
        self._allocation.cover(slots)
        return True

    def read(self, count: int) -> Segment:
        """The next rows of the text. The caller must run them before it calls anything else."""
        segment = self._segment(count)
        self._cached += count
        return segment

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
            path = [slot for slot in range(self._slots) if ancestry >> slot & 1]
            self._cache.commit(self._segment(0, kept), path)
            self._cached += kept
        self.text += tokens
        self._ancestries.clear()
        self._slots = 0
        self._allocation.advance(self._cached)

    def close(self) -> None:
        self._allocation.close()

    def _segment(self, count: int, accepted: int = 0) -> Segment:
        """For running the next `count` tokens, or for committing `accepted` guesses."""
        start, allocation = self._cached, self._allocation
        allocation.advance(start)
        pages, window_pages = allocation.tables(len(self.text) + MAX_GUESSES)
        state = allocation.state_slots(count, accepted)
        return Segment(pages, start, self.text[start : start + count], (), window_pages, state)
