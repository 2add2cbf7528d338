"""Keeps a drafter's faults from reaching a request."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor

from forerun.speculation.drafter import Candidate, Drafter, Tips
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import DraftTree, Path, Token

logger = logging.getLogger(__name__)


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
        with self._guard([sequence]):
            self.drafter.admit(sequence)

    def first_wanted(self, sequence: SequenceState) -> int | None:
        return None if sequence in self._abandoned else self.drafter.first_wanted(sequence)

    def read_hidden(self, sequence: SequenceState, start: int, hidden: Tensor, logits: Tensor | None) -> None:
        with self._guard([sequence]):
            self.drafter.read_hidden(sequence, start, hidden, logits)

    def ready(self, sequence: SequenceState, path: Path) -> bool:
        return self.drafter.ready(sequence, path)

    def backlog(self, sequence: SequenceState, allowance: int) -> int | None:
        if sequence not in self._abandoned:
            with self._guard([sequence]):
                return self.drafter.backlog(sequence, allowance)
        return None

    def grow(self, tips: Tips) -> list[list[Candidate]]:
        served = {sequence: paths for sequence, paths in tips.items() if sequence not in self._abandoned}
        found: dict[SequenceState, list[list[Candidate]]] = {}
        with self._guard(served):
            grown = iter(self.drafter.grow(served) if served else ())
            for sequence, paths in served.items():
                with self._guard([sequence]):
                    found[sequence] = list(map(self._checked, [next(grown) for _ in paths]))
        return [each for sequence, paths in tips.items() for each in found.get(sequence) or [[] for _ in paths]]

    def verifying(self, trees: Mapping[SequenceState, DraftTree]) -> None:
        with self._guard(trees):
            self.drafter.verifying({s: tree for s, tree in trees.items() if s not in self._abandoned})

    def read_scores(self, sequence: SequenceState, tree: DraftTree, logits: Tensor) -> None:
        if sequence not in self._abandoned:
            with self._guard([sequence]):
                self.drafter.read_scores(sequence, tree, logits)

    def commit(self, sequence: SequenceState, tokens: Sequence[Token]) -> None:
        if sequence not in self._abandoned:
            with self._guard([sequence]):
                self.drafter.commit(sequence, tokens)

    def release(self, sequence: SequenceState) -> None:
        with self._guard([]):
            self.drafter.release(sequence)
        self._abandoned.discard(sequence)

    def reset_prefix_cache(self) -> None:
        with self._guard([]):
            self.drafter.reset_prefix_cache()

    def _checked(self, candidates: list[Candidate]) -> list[Candidate]:
        for _, confidence, _ in candidates:
            if not 0 <= confidence <= 1:
                raise ValueError("it gave NaN" if math.isnan(confidence) else "its confidence is not a probability")
        return [candidate for candidate in candidates if 0 <= candidate.token < self._vocab_size]

    @contextmanager
    def _guard(self, sequences: Iterable[SequenceState]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._abandoned.update(sequences)
            if not self._warned:
                self._warned = True
                logger.warning("The %s drafter failed (%s). Requests that it fails go on without it.", self.name, error)
