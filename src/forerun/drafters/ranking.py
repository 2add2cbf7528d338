"""From a drafter's logits to candidates."""

import math
from dataclasses import dataclass

from torch import Tensor

from forerun.ops import Ops
from forerun.ops.types import Draw
from forerun.sampling.adjustments import Adjustments
from forerun.speculation.candidates import Candidate, Candidates, Tips
from forerun.speculation.rejection import distribution
from forerun.speculation.sequence import Proposal, SequenceState
from forerun.speculation.tree import Path

_SPREAD = 0.7  # how far a target's logits stray from its drafter's; calibration refines it
_new_tuple = tuple.__new__


@dataclass(frozen=True)
class Ranking:
    """Chooses as the target will: with its penalties, its filters and its noise.

    Sharing the noise is what makes the two agree above temperature 0 (Gumbel coupling). Under the rejection rule the
    drafter draws with noise of its own instead, and records its draws.
    """

    ops: Ops
    width: int
    rejection: bool = False
    rivals: int = 12
    """How many of the best tokens a confidence is judged among."""

    def candidates(self, logits: Tensor, tips: Tips) -> Candidates:
        """`logits` has a row for each tip, over the target's vocabulary, and is overwritten."""
        adjustments = Adjustments()
        draws: list[Draw] = []
        for sequence, paths in tips.items():
            sampler = sequence.sampler
            adjustments.add(sampler, len(draws), paths)
            draws += [sampler.draw(path, f"draft {path}") for path in paths] if self.rejection else sampler.draws(paths)
        adjustments.apply(logits)
        rows = [(sequence, path) for sequence, paths in tips.items() for path in paths] if self.rejection else []
        grown = []
        for row, best in enumerate(self.ops.choose(logits, draws, max(self.rivals, self.width))):
            if not best:
                # The drafter may lack every token that is allowed here. NaN is a fault, which the guard is told of.
                grown.append([Candidate(0, math.nan)] if logits[row].isnan().any() else [])
            elif self.rejection and draws[row].temperature > 0:
                proposal = Proposal(distribution(logits[row], draws[row]), [token for token, _ in best[: self.width]])
                grown.append(_proposed(*rows[row], proposal))
            else:
                grown.append(self._by_margin(best))
        return Candidates.from_rows(grown)

    def _by_margin(self, best: list[tuple[int, float]]) -> list[Candidate]:
        most, weights = best[0][1], []
        total = 0.02  # however clear the lead, the target may prefer a token that is not here
        for rank, (token, score) in enumerate(best):
            weight = math.exp((score - most) / _SPREAD)
            total += weight
            if rank < self.width:
                weights.append((token, weight))
        # Candidate's own constructor is interpreted even where this module is compiled.
        return [_new_tuple(Candidate, (token, weight / total, rank)) for rank, (token, weight) in enumerate(weights)]


def _proposed(sequence: SequenceState, path: Path, proposal: Proposal) -> list[Candidate]:
    sequence.proposals[path] = proposal
    candidates = []
    left = 1.0
    for rank, token in enumerate(proposal.tokens):
        # Each draw gets its turn only if those before it were rejected. Negative kinds keep these apart from greedy's.
        confidence = left * (0.45 + 0.5 * float(proposal.probabilities[token])) / (1 + rank)
        candidates.append(Candidate(token, confidence, -1 - rank))
        left -= confidence
    return candidates
