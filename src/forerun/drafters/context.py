"""What a draft model has in its cache for one sequence."""

from collections.abc import Sequence

from forerun.config.scope import Scope
from forerun.paging import Allocation, Pools
from forerun.paging.layout import PAGE_SLOTS, pages_for
from forerun.runtime.batch import Segment, TreeSlots
from forerun.runtime.cache import KVCache
from forerun.speculation.tree import Path, Token
from forerun.step import MAX_GUESSES


class DraftContext:
    """A text that only grows, and a tree of guesses after it. All in the draft model's tokens."""

    def __init__(self, text: list[Token], pools: Pools, cache: KVCache, scope: Scope) -> None:
        self.text = text
        self._cache = cache
        self._recurrent = pools.sizes.states > 0
        self._allocation = Allocation(pools, text, scope)
        self._allocation.open()
        self._allocation.restore()
        self._cached = self._allocation.computed  # Ahead of the allocation by the rows that were last handed out.
        self._slots = TreeSlots()
        self._reserved = 0  # slots, in whole pages
        self._root_is_kept = False
        """The last token had a row as a guess. It counts as unread, but is read again only for its logits."""

    @property
    def unread(self) -> int:
        return len(self.text) - self._cached

    @property
    def is_stale(self) -> bool:
        return self._allocation.is_stale

    def reserve(self) -> bool:
        """Take a state slot, and pages for the text and a whole tree, if there are enough."""
        if self._recurrent and not self.text:  # only a first token of text clears what another left in the slot
            return False
        slots = len(self.text) + MAX_GUESSES
        if slots > self._reserved:
            if slots > self._allocation.capacity():
                return False
            self._allocation.cover(slots)
            self._reserved = pages_for(slots) * PAGE_SLOTS
        return True

    def read(self, count: int) -> Segment:
        """The next rows of the text. The caller must run them before it calls anything else."""
        segment = self._segment(count)
        self._cached += count
        return segment

    def rows_for(self, paths: Sequence[Path], positions: int) -> tuple[Segment, list[int | None]]:
        """The rows that the caller must run to predict after each path, and for each path the one that does so.

        A path gets None if it lies past the model's `positions` or the tree's slots are used up.
        """
        length, slots = len(self.text), self._slots
        unread = 0 if self._root_is_kept and () not in paths else length - self._cached
        rows: dict[Path, int] = {(): unread - 1} if unread else {}
        new: list[Path] = []
        for path in paths:
            if path in rows or not 0 < len(path) <= positions - length:
                continue
            missing = [path]  # and its ancestors that have no slot
            while (parent := missing[-1][:-1]) not in slots.masks and parent not in rows:
                missing.append(parent)
            while missing and slots.used + len(new) < MAX_GUESSES:
                rows[missing[-1]] = unread + len(new)
                new.append(missing.pop())
        segment = self._segment(unread, guesses=slots.place(new))
        if unread:
            self._cached, self._root_is_kept = length, False
        elif self._root_is_kept:
            segment = segment._replace(start=length)
        return segment, list(map(rows.get, paths))

    def extend(self, tokens: Sequence[Token]) -> None:
        """Add to the text. Keep the guesses that it bears out and those that follow from it, and forget the others."""
        written, slots = tuple(tokens), self._slots
        self._cached += self._root_is_kept and bool(written)
        # A recurrent state cannot go back for the root's logits, so it never takes in the last token.
        self._root_is_kept = bool(written) and written in slots.masks and not self._recurrent
        kept = max(len(written) - 1, 0)
        while written[:kept] not in slots.masks:
            kept -= 1
        below = slots.below(written) if self._root_is_kept else []
        if path := slots.along(written[: kept + self._root_is_kept]):
            self._cache.commit(self._segment(0, kept), [*path, *map(slots.slot, below)])
            self._cached += kept
        self.text += tokens
        self._slots = TreeSlots()
        if below:
            self._slots.place([node[len(written) :] for node in below])
        self._allocation.advance(self._cached)

    def close(self) -> None:
        self._allocation.close()

    def _segment(self, count: int, accepted: int = 0, guesses: Sequence[tuple[Token, int]] = ()) -> Segment:
        """For running the next `count` tokens, or for committing `accepted` guesses."""
        start, allocation = self._cached, self._allocation
        if start > allocation.computed:
            allocation.advance(start)
        pages, window_pages = allocation.tables(self._reserved)
        state = allocation.state_slots(count, accepted) if self._recurrent else None
        return Segment(pages, start, self.text[start : start + count], guesses, window_pages, state, allocation.is_long)
