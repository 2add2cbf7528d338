"""Turns each row's `min_p`, `top_k` and `top_p` into the least logit that passes them."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from forerun.ops.transfer import upload
from forerun.ops.types import Draw

_ROWS_AT_ONCE = 32  # bounds the memory of the sort


def floors(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """[rows]. Only the rows that have a filter are sorted, and nothing is read back to the host."""
    vocabulary = logits.shape[1]
    result = logits.new_full((len(draws),), -math.inf)
    filtered = [
        (row, draw.temperature, draw.min_p, min(draw.top_k, vocabulary) if draw.top_k > 0 else vocabulary, draw.top_p)
        for row, draw in enumerate(draws)
        if draw.temperature > 0 and (draw.min_p > 0 or 0 < draw.top_k < vocabulary or draw.top_p < 1)
    ]
    if filtered:
        for settings in upload(np.array(filtered, np.float64), logits.device).split(_ROWS_AT_ONCE):
            rows = settings[:, 0].long()
            result[rows] = _floors(logits[rows], *settings[:, 1:].split(1, dim=1))
    return result


def _floors(logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ranked = logits.sort(descending=True).values

    def last(kept: Tensor) -> Tensor:
        return ranked.gather(1, (kept.sum(1, keepdim=True) - 1).clamp(min=0))

    weights = ((ranked.double() - ranked[:, :1]) / temperature).exp().nan_to_num(0, 0, 0)
    floor = last(weights >= min_p).maximum(ranked.gather(1, top_k.long() - 1))
    # The order of a GPU's running sum depends on the batch's shape. In whole numbers, the order does not matter.
    mass = (weights * 2.0 ** (62 - logits.shape[1].bit_length())).long() * (ranked >= floor)
    through = mass.cumsum(1)
    return floor.maximum(last((through - mass < top_p * through[:, -1:]) | (top_p == 1))).flatten()
