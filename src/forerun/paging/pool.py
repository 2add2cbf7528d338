"""Reference-counted numbers of pages or of state slots, with a prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Location(NamedTuple):
    entry: int
    edition: int
    """How often the entry has been published. While both numbers stay the same, so does its content."""


class Pool:
    """Hands out `count` entries, numbered from `first`.

    An entry is taken from those that were used and hold nothing of value, then from those never used (so that memory is
    touched only when needed), and last from the prefix cache, least recently used first.
    """

    def __init__(self, count: int, name: str = "pages", first: int = 0) -> None:
        self.count = count
        self.name = name
        self._references: dict[int, int] = {}
        self._blank: list[int] = []
        self._untouched = iter(range(first, first + count))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._cached: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._editions: dict[int, int] = {}

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def free(self) -> int:
        """How many entries can be had, evictable cached ones included."""
        return self.count - len(self._references)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._cached

    def locate(self, digest: bytes) -> Location | None:
        """Where a cached entry is. Any thread may ask."""
        entry = self._cached.get(digest)
        return None if entry is None else Location(entry, self._editions[entry])

    def allocate(self, n: int) -> list[int]:
        """Take `n` entries to write to. The caller checks `free` first."""
        if n > self.free:
            raise ValueError(f"{n} {self.name} were asked for, but only {self.free} are free.")
        entries = []
        for _ in range(n):
            entries.append(entry := self._blank.pop() if self._blank else self._reclaim())
            self._references[entry] = 1
        return entries

    def share(self, digests: Iterable[bytes]) -> list[int]:
        """Take a reference on each of these cached entries, to read it."""
        entries = [self._cached[digest] for digest in digests]
        for entry in entries:
            self._evictable.pop(entry, None)
            self._references[entry] = self._references.get(entry, 0) + 1
        return entries

    def release(self, entries: Sequence[int]) -> None:
        """Drop one reference on each entry. The later ones will be evicted before the earlier ones."""
        for entry in reversed(entries):
            if others := self._references.pop(entry) - 1:
                self._references[entry] = others
            elif entry in self._digests:
                self._evictable[entry] = None
            else:
                self._blank.append(entry)

    def publish(self, digest: bytes, entry: int) -> None:
        """Enter a held entry in the prefix cache. It must be complete, and never be written again."""
        if self._cached.get(digest) in self._evictable:  # The copy in use is the one that will last longer.
            self.forget(digest)
        if digest not in self._cached:
            self._editions[entry] = self._editions.get(entry, 0) + 1
            self._cached[digest] = entry
            self._digests[entry] = digest

    def forget(self, digest: bytes) -> None:
        """Take an entry out of the prefix cache, if it is there. It stays with its holders."""
        entry = self._cached.pop(digest, None)
        if entry is None:
            return
        del self._digests[entry]
        if entry in self._evictable:
            del self._evictable[entry]
            self._blank.append(entry)

    def clear_cache(self) -> None:
        for digest in list(self._cached):
            self.forget(digest)

    def check_no_leak(self, held: Iterable[int]) -> None:
        """Raise unless `held` names each entry exactly as often as it is referenced."""
        counts = Counter(held)
        if dict(counts) != self._references:
            references = sum(self._references.values())
            raise RuntimeError(f"The {self.name} have {references} references, but sequences hold {counts.total()}.")

    def _reclaim(self) -> int:
        entry = next(self._untouched, None)
        if entry is None:
            entry, _ = self._evictable.popitem(last=False)
            del self._cached[self._digests.pop(entry)]
        return entry
