"""What a drafter is asked, and what it answers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.ops.types import NO_TOKEN
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path, Token

Tips = Mapping[SequenceState, Sequence[Path]]
"""The nodes to guess after. A node comes after its ancestors, in the same call or an earlier one of the step."""


class Candidate(NamedTuple):
    """One entry of `Candidates`, for code that works on lists."""

    token: Token
    confidence: float
    kind: int = 0


class Candidates(NamedTuple):
    """The tokens that may follow each tip, best first. Every array is [tips, k], with the tips in the order asked."""

    tokens: NDArray[np.int64]
    """A row that has fewer is padded with `NO_TOKEN`."""
    confidences: NDArray[np.float64]
    """The drafter's own estimate that the target writes each token. A row sums to less than 1; padding has 0."""
    kinds: NDArray[np.int64] | None = None
    """Candidates of one kind are calibrated together. By default a candidate's kind is its column."""

    @classmethod
    def from_rows(cls, rows: Iterable[Sequence[Candidate]]) -> "Candidates":
        rows = list(rows)
        width = max(map(len, rows), default=0)
        padded = [[*row, *[(NO_TOKEN, 0.0, 0)] * (width - len(row))] for row in rows]
        tokens, confidences, kinds = np.array(padded, np.float64).reshape(len(rows), width, 3).transpose(2, 0, 1)
        return cls(tokens.astype(np.int64), confidences.copy(), kinds.astype(np.int64))

    def rows(self) -> list[list[Candidate]]:
        kinds = np.indices(self.tokens.shape)[1] if self.kinds is None else self.kinds
        rows = zip(self.tokens.tolist(), self.confidences.tolist(), kinds.tolist(), strict=True)
        return [[each for each in map(Candidate, *row) if each.token != NO_TOKEN] for row in rows]

    def for_tips(self, answered: Tips, tips: Tips) -> "Candidates":
        """These are the candidates after `answered`, a part of `tips`. Adds an empty row for each other tip."""
        if answered is tips or len(self.tokens) == sum(map(len, tips.values())):
            return self
        rows = iter(self.rows())
        return self.from_rows(
            next(rows) if path in answered.get(sequence, ()) else []
            for sequence, paths in tips.items()
            for path in paths
        )


NO_CANDIDATES = Candidates.from_rows([])
"""The answer for no tips."""
