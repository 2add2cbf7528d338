"""Which part of a width a rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate


class CannotSplit(Exception):
    """Its message names what the number of ranks does not divide."""


@dataclass(frozen=True)
class Span:
    whole: int
    own: tuple[range, ...]
    held: int = 0
    """By all ranks together, where it is split. That is more than `whole` if several ranks hold one key head."""

    @classmethod
    def of(cls, width: "Span | int") -> "Span":
        """A number is a width that every rank holds whole."""
        return width if isinstance(width, Span) else cls(width, (range(width),))

    @classmethod
    def interleaved(cls, spans: Sequence["Span"], groups: int) -> "Span":
        """Widths that one tensor holds group by group. The first one's columns all come first."""
        sizes = [span.whole // groups for span in spans]
        own = []
        for span, size, offset in zip(spans, sizes, accumulate(sizes, initial=0), strict=False):
            (run,) = span.own
            for group in range(run.start // size, -(-run.stop // size)):
                shift = group * (sum(sizes) - size) + offset
                own.append(range(max(run.start, group * size) + shift, min(run.stop, (group + 1) * size) + shift))
        return cls(groups * sum(sizes), tuple(own), sum(span.held for span in spans))

    @property
    def width(self) -> int:
        return sum(map(len, self.own))

    def __add__(self, other: "Span") -> "Span":
        """Two widths that one tensor holds after each other."""
        moved = (range(run.start + self.whole, run.stop + self.whole) for run in other.own)
        return Span(self.whole + other.whole, (*self.own, *moved), self.held + other.held)

    def twice(self, head_dim: int) -> "Span":
        """Two such widths whose heads alternate in one tensor."""
        return Span.interleaved([self, self], self.whole // head_dim)

    def per_head(self, head_dim: int) -> "Span":
        """One column for each head."""
        own = (range(run.start // head_dim, run.stop // head_dim) for run in self.own)
        return Span(self.whole // head_dim, tuple(own), self.held // head_dim)


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1

    def share(self, width: int) -> Span:
        own = range(self.index * width // self.count, (self.index + 1) * width // self.count)
        if width < self.count:
            raise CannotSplit(f"a width of {width}")
        return Span(width, (own,), width if self.count > 1 else 0)

    def heads(self, heads: int, key_heads: int, head_dim: int, key_dim: int | None = None) -> tuple[Span, Span]:
        """The spans of heads and of the key heads that they share.

        With fewer key heads than ranks, each is held by all the ranks whose heads read it.
        """
        if heads % self.count or (key_heads % self.count and self.count % key_heads):
            raise CannotSplit(f"the {heads} attention heads and {key_heads} key heads")
        key_dim = key_dim or head_dim
        first, own = self.index * key_heads // self.count, max(key_heads // self.count, 1)
        held = own * key_dim * self.count if self.count > 1 else 0
        keys = Span(key_heads * key_dim, (range(first * key_dim, (first + own) * key_dim),), held)
        return self.share(heads * head_dim), keys
