"""The classic rejection rule, as another way to sample at a node. It keeps the distribution but not the text."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from forerun.ops.reference import filtered
from forerun.ops.types import RowSamplingParams
from forerun.speculation.sequence import Proposal
from forerun.speculation.tree import Token


def distribution(logits: Tensor, draw: RowSamplingParams) -> NDArray[np.float64]:
    """The probabilities with which `Ops.sample` picks each token from one row, above temperature 0."""
    kept = filtered(logits.cpu(), draw).double()
    return ((kept - kept.max()) / draw.temperature).softmax(0).numpy()


def sample_by_rejection(target: NDArray[np.float64], proposal: Proposal, key: int) -> Token:
    """An exact sample of `target` that is one of the proposal's tokens as often as the rule allows.

    Every draw takes part, whether or not its node stayed in the tree, so pruning leaves cannot bias the result.
    """
    random = np.random.default_rng(key)
    p, q = target, proposal.probabilities.copy()
    for token in proposal.tokens:
        if q[token] == 0:  # what is left of q has underflowed
            break
        q /= q.sum()
        if random.random() * q[token] < p[token]:
            return token
        p = np.maximum(p - q, 0)
        p /= p.sum()
        q[token] = 0
    return int(random.choice(len(p), p=p))
