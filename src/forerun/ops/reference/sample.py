"""Sampling from one row of logits."""

import math

import numpy as np
from torch import Tensor

from forerun.ops.noise import gumbel
from forerun.ops.types import RowSamplingParams


def filtered(logits: Tensor, draw: RowSamplingParams) -> Tensor:
    """One row of logits, with -inf for the tokens that the draw's filters drop."""
    if draw.temperature == 0 or (draw.min_p == 0 and draw.top_k <= 0 and draw.top_p == 1):
        return logits
    ranked = logits.sort(descending=True).values
    weights = ((ranked.double() - ranked[0]) / draw.temperature).exp()
    floor = ranked[weights >= draw.min_p][-1]
    if 0 < draw.top_k < len(ranked):
        floor = floor.maximum(ranked[draw.top_k - 1])
    if draw.top_p < 1:
        weights = weights * (ranked >= floor)
        floor = floor.maximum(ranked[weights.cumsum(0) - weights < draw.top_p * weights.sum()][-1])
    return logits.masked_fill(logits < floor, -math.inf)


def sample(logits: Tensor, draw: RowSamplingParams, count: int) -> list[tuple[int, float]]:
    if not logits.max().isfinite():
        return []
    scores = filtered(logits, draw).numpy()
    if draw.temperature > 0:
        scores = scores + np.float32(draw.temperature) * gumbel(draw.key, np.arange(len(scores)))
    least = np.partition(scores, -min(count, len(scores)))[-min(count, len(scores))]
    best = np.flatnonzero((scores >= least) & (scores > -math.inf))
    return [(int(token), float(scores[token])) for token in best[np.argsort(-scores[best], kind="stable")][:count]]
