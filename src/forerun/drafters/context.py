"""What a draft model has in its cache for one sequence."""

from collections.abc import Sequence

from forerun.paging import Allocation, Pools
from forerun.runtime.batch import Segment
from forerun.runtime.cache import Cache
from forerun.scope import Scope
from forerun.speculation.tree import Path, Token
from forerun.step import MAX_GUESSES


class DraftContext:
    """A text that only grows, and a tree of guesses after it. All in the draft model's tokens."""

    def __init__(self, text: list[Token], pools: Pools, cache: Cache, scope: Scope) -> None:
        self.text = text
        self._cache = cache
        self._recurrent = pools.sizes.states > 0
        self._allocation = Allocation(pools, text, scope)
        self._allocation.open()
        self._cached = self._allocation.computed  # Ahead of the allocation by the rows that were last handed out.
        self._ancestries: dict[Path, int] = {}
        self._slots = 0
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
        guesses: list[tuple[Token, int]] = []
        if self._root_is_kept and () not in paths:
            segment = self._segment(0, guesses=guesses)._replace(start=len(self.text))
        else:
            segment = self._segment(self.unread, guesses=guesses)
            self._cached, self._root_is_kept = len(self.text), False
        first, ancestries, deepest = len(segment.text), self._ancestries, positions - len(self.text)
        rows: dict[Path, int] = {(): first - 1} if first else {}
        for path in paths:
            if path in rows or not 0 < len(path) <= deepest:
                continue
            nodes = [path]  # and the ancestors that have no slot
            while len(nodes[-1]) > 1 and (parent := nodes[-1][:-1]) not in ancestries:
                nodes.append(parent)
            while nodes and self._slots < MAX_GUESSES:
                node = nodes.pop()
                ancestries[node] = ancestry = ancestries.get(node[:-1], 0) | 1 << self._slots
                self._slots += 1
                rows[node] = first + len(guesses)
                guesses.append((node[-1], ancestry))
        return segment, [rows.get(path) for path in paths]

    def extend(self, tokens: Sequence[Token]) -> None:
        """Add to the text. Keep the guesses that it bears out and those that follow from it, and forget the others."""
        written = tuple(tokens)
        self._cached += self._root_is_kept and bool(written)
        # A recurrent state cannot go back for the root's logits, so it never takes in the last token.
        self._root_is_kept = written in self._ancestries and not self._recurrent
        kept = 0
        while kept < len(written) - 1 and written[: kept + 1] in self._ancestries:
            kept += 1
        subtree = self._subtree(written) if self._root_is_kept else {}
        if ancestry := self._ancestries.get(written[: kept + self._root_is_kept]):
            path = [slot for slot in range(self._slots) if ancestry >> slot & 1]
            self._cache.commit(self._segment(0, kept), [*path, *subtree.values()])
            self._cached += kept
        self.text += tokens
        self._ancestries.clear()
        for slot, node in enumerate(subtree):
            self._ancestries[node] = self._ancestries.get(node[:-1], 0) | 1 << slot
        self._slots = len(subtree)
        self._allocation.advance(self._cached)

    def close(self) -> None:
        self._allocation.close()

    def _subtree(self, root: Path) -> dict[Path, int]:
        """The slots of the guesses below a node, ascending, by their paths from it."""
        slots = {root: self._ancestries[root].bit_length() - 1}
        for node, ancestry in sorted(self._ancestries.items(), key=lambda item: item[1]):
            if node[:-1] in slots:
                slots[node] = ancestry.bit_length() - 1
        return {node[len(root) :]: slot for node, slot in slots.items() if node != root}

    def _segment(self, count: int, accepted: int = 0, guesses: Sequence[tuple[Token, int]] = ()) -> Segment:
        """For running the next `count` tokens, or for committing `accepted` guesses."""
        start, allocation = self._cached, self._allocation
        allocation.advance(start)
        pages, window_pages = allocation.tables(len(self.text) + MAX_GUESSES)
        state = allocation.state_slots(count, accepted)
        return Segment(pages, start, self.text[start : start + count], guesses, window_pages, state, allocation.is_long)
