"""Turns each row's `min_p`, `top_k` and `top_p` into the least logit that passes them, without sorting.

The two last ask for the largest threshold at or above which enough tokens, or enough probability, remain. That is found
two bits at a time, in the order of the floats' bits.
"""

import math
from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.transfer import upload
from forerun.ops.types import RowSamplingParams

_ELEMENTS = 4096  # of logits that a program holds at once
_MOST_ROWS = 16
_DIGITS = tl.constexpr(4)


@triton.jit
def _as_float(rank: tl.tensor) -> tl.tensor:
    """The float32 at this place, from 0 to 2**32, in their order. Those before -inf and past +inf are NaN."""
    bits = tl.where(rank >= 2**31, rank - 2**31, -1 - rank)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _above(
    logits: tl.tensor,
    vocabulary: tl.tensor,
    thresholds: tl.tensor,
    most: tl.tensor,
    temperature: tl.tensor,
    WEIGHED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """[rows, thresholds, 1]: how many logits reach each, or how much weight they have."""
    token = tl.arange(0, TOKENS)[None, None, :]
    sums = tl.full((thresholds.shape[0], thresholds.shape[1], TOKENS), 0, tl.float32)
    for start in range(0, vocabulary, TOKENS):
        logit = tl.load(logits + start + token, start + token < vocabulary, other=float("nan"))
        weight = tl.where(logit == most, 1.0, tl.exp((logit - most) / temperature)) if WEIGHED else 1.0
        sums += tl.where(logit >= thresholds, weight, 0.0)
    return tl.sum(sums, 2, keep_dims=True)


@triton.jit
def _search(
    logits: tl.tensor,
    vocabulary: tl.tensor,
    floor: tl.tensor,
    goal: tl.tensor,
    most: tl.tensor,
    temperature: tl.tensor,
    WEIGHED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """The largest threshold that leaves the goal, or else `floor`."""
    digit = tl.arange(0, _DIGITS)[None, :, None].to(tl.int64)
    rank = tl.full(floor.shape, 0, tl.int64)
    for place in range(16):
        ranks = rank + (digit << (30 - 2 * place))
        left = _above(logits, vocabulary, _as_float(ranks), most, temperature, WEIGHED, TOKENS)
        rank = tl.max(tl.where((left >= goal) & (left > 0), ranks, rank), 1, keep_dims=True)
    found = _as_float(rank)
    return tl.where(found > floor, found, floor)


@triton.jit(do_not_specialize=["count"])
def _floors(
    logits: tl.tensor,
    settings: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    vocabulary: tl.int32,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Each of `count` settings is a row's number, its temperature, how far below its best it may go, k and p."""
    place = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None], count - 1)
    settings += 5 * place
    row, temperature = tl.load(settings).to(tl.int64), tl.load(settings + 1)
    top_k, top_p = tl.load(settings + 3), tl.load(settings + 4)
    logits += row * vocabulary
    token = tl.arange(0, TOKENS)[None, None, :]
    highest = tl.full((ROWS, 1, TOKENS), -float("inf"), tl.float32)
    for start in range(0, vocabulary, TOKENS):
        highest = tl.maximum(highest, tl.load(logits + start + token, start + token < vocabulary, other=-float("inf")))
    most = tl.max(highest, 2, keep_dims=True)
    floor = most + tl.load(settings + 2)
    if tl.min(top_k) < vocabulary:
        floor = _search(logits, vocabulary, floor, top_k, most, temperature, False, TOKENS)
    if tl.min(top_p) < 1:
        goal = top_p * _above(logits, vocabulary, floor, most, temperature, True, TOKENS)
        floor = tl.where(top_p < 1, _search(logits, vocabulary, floor, goal, most, temperature, True, TOKENS), floor)
    tl.store(out + row, floor)


def floors(logits: Tensor, draws: Sequence[RowSamplingParams]) -> Tensor:
    """[rows], for contiguous logits. Only the rows that have a filter are read, and nothing goes back to the host."""
    vocabulary = logits.shape[1]
    result = logits.new_full((len(draws),), -math.inf)
    filtered = [
        (row, temperature, temperature * math.log(min_p) if min_p else -math.inf, max(top_k, 0) or vocabulary, top_p)
        for row, (temperature, top_k, top_p, min_p, _) in enumerate(draws)
        if temperature > 0 and (min_p > 0 or 0 < top_k < vocabulary or top_p < 1)
    ]
    if filtered:
        tokens = min(triton.next_power_of_2(vocabulary), _ELEMENTS)
        together = min(_ELEMENTS // tokens, _MOST_ROWS)
        _floors[(triton.cdiv(len(filtered), together),)](
            *(logits, upload(np.array(filtered, np.float32), logits.device), result),
            *(len(filtered), vocabulary, together, tokens),
            num_warps=16,
            enable_fp_fusion=False,
        )
    return result
