"""Keeps a drafter's faults from reaching a request."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import TypeVar, TypeVarTuple

from torch import Tensor

from forerun.speculation.drafter import Candidate, Drafter, Tips
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import DraftTree, Path, Token

logger = logging.getLogger(__name__)

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


class GuardedDrafter(Drafter):
    """Drops guesses that the target has no token for. A sequence that the drafter fails goes on without it.

    A confidence that is no probability fails its own sequence. An exception fails all those of that call.
    """

    def __init__(self, drafter: Drafter, vocab_size: int) -> None:
        self.name = drafter.name
        self.cost = drafter.cost
        self.runs_ahead = drafter.runs_ahead
        self.levels = drafter.levels
        self.early_exit = drafter.early_exit
        self.wants_scores = drafter.wants_scores
        self.taps = drafter.taps
        self.wants_logits = drafter.wants_logits
        self.drafter = drafter
        self._vocab_size = vocab_size
        self._abandoned: set[SequenceState] = set()
        self._warned = False

    def admit(self, sequence: SequenceState) -> None:
        self._guarded([sequence], self.drafter.admit, sequence)

    def first_wanted(self, sequence: SequenceState) -> int | None:
        return None if sequence in self._abandoned else self.drafter.first_wanted(sequence)

    def read_hidden(self, sequence: SequenceState, start: int, hidden: Tensor, logits: Tensor | None) -> None:
        self._guarded([sequence], self.drafter.read_hidden, sequence, start, hidden, logits)

    def ready(self, sequence: SequenceState, path: Path) -> bool:
        return self.drafter.ready(sequence, path)

    def backlog(self, sequence: SequenceState, allowance: int) -> int | None:
        if sequence in self._abandoned:
            return None
        return self._guarded([sequence], self.drafter.backlog, sequence, allowance)

    def grow(self, tips: Tips) -> list[list[Candidate]]:
        served = self._served(tips)
        grown = (self._guarded(served, self.drafter.grow, served) if served else None) or []
        if len(grown) == sum(map(len, tips.values())) and self._all_sound(grown):
            return grown
        each = iter(grown)
        found = {
            s: self._guarded([s], self._checked, [*islice(each, len(paths))], paths) for s, paths in served.items()
        }
        return [each for sequence, paths in tips.items() for each in found.get(sequence) or [[] for _ in paths]]

    def verifying(self, trees: Mapping[SequenceState, DraftTree]) -> None:
        self._guarded(trees, self.drafter.verifying, self._served(trees))

    def read_scores(self, sequence: SequenceState, tree: DraftTree, logits: Tensor) -> None:
        if sequence not in self._abandoned:
            self._guarded([sequence], self.drafter.read_scores, sequence, tree, logits)

    def commit(self, sequence: SequenceState, tokens: Sequence[Token]) -> None:
        if sequence not in self._abandoned:
            self._guarded([sequence], self.drafter.commit, sequence, tokens)

    def release(self, sequence: SequenceState) -> None:
        self._guarded([], self.drafter.release, sequence)
        self._abandoned.discard(sequence)

    def reset_prefix_cache(self) -> None:
        self._guarded([], self.drafter.reset_prefix_cache)

    def _served(self, work: Mapping[SequenceState, _Result]) -> Mapping[SequenceState, _Result]:
        abandoned = self._abandoned
        return {sequence: each for sequence, each in work.items() if sequence not in abandoned} if abandoned else work

    def _all_sound(self, grown: list[list[Candidate]]) -> bool:
        size = self._vocab_size
        for candidates in grown:
            for token, confidence, _ in candidates:
                if not (0 <= token < size and 0.0 <= confidence <= 1.0):
                    return False
        return True

    def _checked(self, grown: list[list[Candidate]], paths: Sequence[Path]) -> list[list[Candidate]]:
        if len(grown) < len(paths):
            raise ValueError("it left out a node")
        for _, confidence, _ in chain.from_iterable(grown):
            if not 0 <= confidence <= 1:
                raise ValueError("it gave NaN" if math.isnan(confidence) else "its confidence is not a probability")
        return [[each for each in candidates if 0 <= each.token < self._vocab_size] for candidates in grown]

    def _guarded(
        self, sequences: Iterable[SequenceState], call: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result | None:
        try:
            return call(*arguments)
        except Exception as error:
            self._abandoned.update(sequences)
            if not self._warned:
                self._warned = True
                logger.warning("The %s drafter failed (%s). Requests that it fails go on without it.", self.name, error)
            return None
