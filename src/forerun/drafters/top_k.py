"""From a drafter's logits to its top-k candidates."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from forerun.ops import Ops
from forerun.ops.types import NO_TOKEN, RowSamplingParams
from forerun.sampling.logits_processors import LogitsProcessors
from forerun.speculation.candidates import Candidates, Tips
from forerun.speculation.rejection import distribution
from forerun.speculation.sequence import Proposal

_SPREAD = 0.7  # how far a target's logits stray from its drafter's; calibration refines it
_UNLISTED = 0.02  # odds against the best token that the target prefers one that is not listed, however clear the lead
# Under the rejection rule, a first draw is taken with about this probability, plus this times the drafter's own.
_ACCEPTED, _ACCEPTED_IF_SURE = 0.45, 0.5


@dataclass(frozen=True)
class TopK:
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
        processors = LogitsProcessors()
        draws: list[RowSamplingParams] = []
        for sequence, paths in tips.items():
            sampler = sequence.sampler
            processors.add(sampler, len(draws), paths)
            draws += [sampler.draw(path, f"draft {path}") for path in paths] if self.rejection else sampler.draws(paths)
        processors.apply(logits)
        tokens, scores = self.ops.sample(logits, draws, max(self.rivals, self.width))
        # The drafter may lack every token that is allowed at a tip.
        empty = [row for row, best in enumerate(tokens[:, 0].tolist()) if best == NO_TOKEN]
        if empty:
            scores[empty, 0] = 0
        weights = np.exp(np.subtract(scores, scores[:, :1], dtype=np.float64) / _SPREAD)
        confidences = weights[:, : self.width] / np.add.reduce(weights, 1, keepdims=True, initial=_UNLISTED)
        for row in empty:  # NaN is a fault, which the guard is told of
            confidences[row] = math.nan if logits[row].isnan().any() else 0
        candidates = Candidates(tokens[:, : self.width], confidences)
        return _with_proposals(candidates, logits, draws, tips) if self.rejection else candidates


def _with_proposals(candidates: Candidates, logits: Tensor, draws: list[RowSamplingParams], tips: Tips) -> Candidates:
    """Above temperature 0 the candidates are random draws, which the rejection rule must be told of."""
    tokens, confidences, _ = candidates
    kinds = np.indices(tokens.shape)[1]
    nodes = [(sequence, path) for sequence, paths in tips.items() for path in paths]
    for row, ((sequence, path), draw) in enumerate(zip(nodes, draws, strict=True)):
        drawn = [token for token in tokens[row].tolist() if token != NO_TOKEN]
        if draw.temperature == 0 or not drawn:
            continue
        proposal = sequence.proposals[path] = Proposal(distribution(logits[row], draw), drawn)
        kinds[row] = -1 - kinds[row]  # calibrated apart from greedy candidates
        left = 1.0  # a draw gets its turn only if those before it were rejected
        for rank, token in enumerate(drawn):
            confidences[row, rank] = left * (_ACCEPTED + _ACCEPTED_IF_SURE * proposal.probabilities[token]) / (1 + rank)
            left -= confidences[row, rank]
    return Candidates(tokens, confidences, kinds)
