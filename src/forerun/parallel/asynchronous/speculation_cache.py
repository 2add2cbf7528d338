"""Drafts for a verification's likely outcomes while it is still under way (Kumar, Dao and May, arXiv 2603.03251).

An outcome is what a pass appends: the accepted guesses and the target's token after them. So the outcomes of a tree
are the drafter's candidates that are not in it, and their chances are its reach for them.
"""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun.speculation.candidates import Candidate
from forerun.speculation.drafter import Drafter
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path, Token
from forerun.step import MAX_GUESSES

Found = dict[Path, list[Candidate]]
"""The candidates after each path."""
Tree = Mapping[Path, float]
"""Each node's reach, parents first."""

_LEAST_CHANCE = 0.004  # of an outcome; a rarer one is not worth a row of the drafter
_LEAST_REACH = 0.1  # below an outcome; the controller would not pay a row for a child of anything less
_LATE_CHANCE = 0.15  # that drafts which cannot be whole in time must have together, to be begun at all
_LEAST_DOUBT = 0.04  # the chance that the target leaves the tree at a node, however sure the drafter is
_TRUST = 0.8  # in the drafter's confidence: where it is sure and wrong, its next guesses are still the best there are
_MOST_ROWS = 64  # in one pass, since news from the target waits for its end
_FREE_ROWS = 4  # cost little more than one
_LONG_READ = 0.25  # seconds of reading a text, above which the worker is told not to wait


def after(found: Found, tokens: Sequence[Token]) -> Found:
    """What is still of use once these tokens are text. A node that the drafter had no room for may fit now."""
    if not tokens:
        return found
    written = tuple(tokens)
    return {path[len(written) :]: known for path, known in found.items() if known and path[: len(written)] == written}


def outcomes(tree: Tree, found: Found) -> Iterator[tuple[Path, float]]:
    """What the target may append after checking the tree, with the chance of each.

    The paper spreads a fixed fan-out geometrically over depths. Reach falls that way too, and knows the weak links.
    """
    ending = dict(tree)
    for path, reach in tree.items():
        if path:
            ending[path[:-1]] -= reach
    for path, reach in tree.items():
        others = [candidate for candidate in found[path] if (*path, candidate.token) not in tree]
        left = 1 - sum(candidate.confidence for candidate in found[path] if candidate not in others)
        for rank, (token, confidence, _) in enumerate(others, 1):
            share = _TRUST * confidence / max(left, 1e-6) + (1 - _TRUST) * 0.5**rank
            yield (*path, token), max(ending[path], _LEAST_DOUBT * reach) * share


class Expectation(NamedTuple):
    """How the next step will draft."""

    shape: tuple[int, ...]
    """Children of each node, by depth."""
    prunes: bool
    """Whether it leaves out unlikely nodes."""


class Report(NamedTuple):
    """What the drafting process sends to the worker after each of its passes."""

    sequence_id: int
    length: int
    """Of the text that the paths start from."""
    found: Found | None
    """None if the drafter cannot guess for this sequence now."""


@dataclass(eq=False)
class _Subject:
    """A sequence as the drafting process knows it."""

    sequence: SequenceState
    found: Found = field(default_factory=dict)
    tree: Tree = field(default_factory=dict)
    """What the target is checking; empty once the outcome is known."""
    cached: set[Path] = field(default_factory=set)
    """The nodes that the drafter's cache holds. `found` may know others."""


class _Wish(NamedTuple):
    """A node that the next step may ask for, with the chance of the outcome that it lies below."""

    chance: float
    levels: int
    """Passes until the draft that this node belongs to is whole."""
    subject: _Subject
    path: Path


def _with_room(wishes: Sequence[_Wish]) -> Iterator[_Wish]:
    """Those whose whole drafts fit the drafter's tree. If all were begun, the slots would run out before any ended."""
    taken = {wish.subject: len(wish.subject.cached) for wish in wishes}
    for wish in wishes:
        if taken[wish.subject] + wish.levels <= MAX_GUESSES:
            taken[wish.subject] += wish.levels
            yield wish


class SpeculationCache:
    """Runs a drafter one pass at a time, so that news from the target can come between any two."""

    def __init__(
        self,
        drafter: Drafter,
        expected: Expectation,
        before_long_read: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
        keeps_subtree: bool = True,
    ) -> None:
        """`before_long_read` warns whoever might wait for an answer that a long text comes first.

        A drafter that `keeps_subtree` need not read the nodes below an outcome again after a hit.
        """
        assert drafter.cost
        self._drafter = drafter
        self._cost = drafter.cost
        self._before_long_read = before_long_read
        self._clock = clock
        self._keeps_subtree = keeps_subtree
        self._subjects: dict[int, _Subject] = {}
        self._expected = expected
        self._deadline: float | None = None

    def admit(self, sequence: SequenceState) -> None:
        """The target's reading of a prompt is the verification of a tree with only a root."""
        self._subjects[sequence.admission.sequence_id] = _Subject(sequence, tree={(): 1.0})
        self._deadline = None

    def extend(self, sequence_id: int, tokens: Sequence[Token]) -> None:
        subject = self._subjects[sequence_id]
        for token in tokens:
            subject.sequence.append(token)
        written = tuple(tokens)
        kept = subject.cached if self._keeps_subtree else ()
        subject.cached = {path[len(written) :] for path in kept if path[: len(written)] == written}
        subject.found, subject.tree = after(subject.found, tokens), {}

    def release(self, sequence_id: int) -> None:
        self._drafter.release(self._subjects.pop(sequence_id).sequence)

    def reset_prefix_cache(self) -> None:
        self._drafter.reset_prefix_cache()

    def expect(self, trees: Mapping[int, Tree], expected: Expectation, deadline: float | None) -> None:
        """The target has begun to check these trees, and should be done by `deadline`."""
        for sequence_id, tree in trees.items():
            self._subjects[sequence_id].tree = tree
        self._expected = expected
        self._deadline = deadline

    def answer(self, asked: Mapping[int, Sequence[Path]]) -> list[Report]:
        """Draft just in time. What was found while the question was on its way has been reported already."""
        tips = {self._subjects[sequence_id]: paths for sequence_id, paths in asked.items()}
        return self._grow({s: [path for path in paths if path not in s.found] for s, paths in tips.items()})

    def advance(self) -> list[Report]:
        """One pass towards the likeliest outcomes' drafts. Returns nothing when no pass is worth making."""
        tips: dict[_Subject, list[Path]] = {}
        for subject in self._subjects.values():
            if unknown := [path for path in subject.tree if path not in subject.found]:
                tips[subject] = unknown
        if not tips:
            for wish in self._affordable([wish for s in self._subjects.values() for wish in self._wishes(s)]):
                tips.setdefault(wish.subject, []).append(wish.path)
        return self._grow(tips)

    def _wishes(self, subject: _Subject) -> Iterator[_Wish]:
        """The nodes that could be asked for in the next step and can be computed now."""
        sequence = subject.sequence
        for outcome, chance in outcomes(subject.tree, subject.found):
            shape = self._expected.shape[: max(sequence.room - len(outcome) - 1, 0)]
            if shape and chance > _LEAST_CHANCE and outcome[-1] not in sequence.admission.stop_tokens:
                for path, levels in self._frontier(subject.found, outcome, shape, 1.0):
                    yield _Wish(chance, levels, subject, path)

    def _frontier(self, found: Found, path: Path, shape: Sequence[int], reach: float) -> Iterator[tuple[Path, int]]:
        if path not in found:
            yield path, len(shape)
        elif len(shape) > 1:
            for token, confidence, _ in found[path][: shape[0]]:
                if reach * confidence > _LEAST_REACH or not self._expected.prunes:
                    yield from self._frontier(found, (*path, token), shape[1:], reach * confidence)

    def _affordable(self, wishes: list[_Wish]) -> list[_Wish]:
        """As many of the likeliest as can have their whole draft by the time the target is done."""
        wishes = list(_with_room(sorted(wishes, key=lambda wish: wish.chance, reverse=True)))[:_MOST_ROWS]
        if self._deadline is None:
            return wishes[:_FREE_ROWS]
        left = self._deadline - self._clock()
        count = len(wishes)
        while count and self._seconds(wishes[:count]) > left:
            count -= 1
        if count:
            return wishes[:count]
        # The target may be late, and part of a draft is worth having. But a pass under way holds up the answer to a
        # miss, and takes bandwidth from a target that shares its memory.
        few = wishes[:_FREE_ROWS]
        return few if sum(wish.chance for wish in few) > _LATE_CHANCE else []

    def _seconds(self, wishes: Sequence[_Wish]) -> float:
        context = len(wishes[0].subject.sequence.tokens)
        rows = (sum(wish.levels > level for wish in wishes) for level in range(max(wish.levels for wish in wishes)))
        return sum(self._cost.seconds([(count, context)]) for count in rows)

    def _grow(self, tips: Mapping[_Subject, Sequence[Path]]) -> list[Report]:
        reports, able, load, unread = [], {}, [], []
        for subject, paths in tips.items():
            if not paths:
                continue
            sequence = subject.sequence
            backlog = self._drafter.backlog(sequence, sys.maxsize)
            if backlog is None:
                subject.tree = {}
                reports.append(Report(sequence.admission.sequence_id, len(sequence.tokens), None))
            else:
                able[subject] = paths
                rows = {path[:depth] for path in paths for depth in range(len(path))} - subject.cached | set(paths)
                subject.cached |= rows
                load.append((len(rows) + backlog, len(sequence.tokens)))
                unread += [(backlog, len(sequence.tokens))] if backlog else []
        if not able:
            return reports
        if unread and self._cost.seconds(unread) - self._cost.rows(1) > _LONG_READ:
            self._before_long_read()
        began = self._clock()
        grown = iter(self._drafter.grow({subject.sequence: paths for subject, paths in able.items()}).rows())
        self._cost.observe(load, self._clock() - began)
        for subject, paths in able.items():
            found = {path: next(grown) for path in paths}
            subject.found |= found
            reports.append(Report(subject.sequence.admission.sequence_id, len(subject.sequence.tokens), found))
        return reports
