"""Samples with the keyed noise of `ops.noise`."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.filters import floors
from forerun.ops.transfer import upload
from forerun.ops.types import NO_TOKEN, Choices, RowSamplingParams

_ELEMENTS = 2048  # for one program

# A choice is one int64 that sorts as choices do: the score in its high half, and the token, reversed, in its low half.
_LAST_TOKEN = tl.constexpr(2**31 - 1)
_NOTHING = tl.constexpr(-(2**63) + 1)
_BROKEN = tl.constexpr(2**63 - 1)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(token.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    tail = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log1p(-tail): the quotient undoes the rounding of `rest`.
    rest = 1 - tail
    return -tl.log(tl.where(rest == 1, tail, -tl.log(rest) * tl.div_rn(tail, tl.maximum(1 - rest, 2.0**-24))))


@triton.jit(do_not_specialize=["rows", "count"])
def _sample(
    logits: tl.tensor,
    floors: tl.tensor,
    draws: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    vocabulary: tl.int32,
    count: tl.int32,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The `count` best choices in each stretch of the vocabulary. A draw is a key and the bits of a temperature."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[None, :]
    live = row < rows
    logit = tl.load(logits + row * vocabulary + token, live & (token < vocabulary), other=-float("inf"))
    temperature = tl.load(draws + 2 * row + 1, live, other=0).to(tl.int32).to(tl.float32, bitcast=True)
    score = logit + temperature * _gumbel(tl.load(draws + 2 * row, live, other=0), token)

    bits = score.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    choices = (ordered.to(tl.int64) << 32) | (_LAST_TOKEN - token)
    choices = tl.where((logit >= tl.load(floors + row, live, other=0.0)) & (score > -float("inf")), choices, _NOTHING)
    choices = tl.where(logit < float("inf"), choices, _BROKEN)
    out += (row * tl.num_programs(1) + tl.program_id(1)) * count
    for rank in range(count):
        best = tl.max(choices, 1, keep_dims=True)
        tl.store(out + rank, best, live)
        choices = tl.where(choices == best, _NOTHING, choices)


def best_choices(logits: Tensor, draws: Sequence[RowSamplingParams], count: int) -> Tensor:
    """[rows, at most `count`], best first and still on the device."""
    logits = logits.contiguous()
    rows, vocabulary = logits.shape
    tokens = min(triton.next_power_of_2(vocabulary), _ELEMENTS)
    together, stretches, count = _ELEMENTS // tokens, triton.cdiv(vocabulary, tokens), min(count, vocabulary)
    packed = np.empty((rows, 2), np.uint64)
    packed[:, 0] = [draw.key for draw in draws]
    packed[:, 1] = np.array([draw.temperature for draw in draws], np.float32).view(np.uint32)
    out = logits.new_empty((rows, stretches * count), dtype=torch.int64)
    _sample[triton.cdiv(rows, together), stretches](
        *(logits, floors(logits, draws), upload(packed.view(np.int64), logits.device), out),
        *(rows, vocabulary, count, together, tokens),
        num_warps=8,
        enable_fp_fusion=False,
    )
    return out.topk(count).values


def read_choices(choices: Tensor) -> Choices:
    """The one copy to the host that sampling makes."""
    packed = choices.cpu().numpy()
    ordered = (packed >> 32).astype(np.int32)
    scores = np.copysign(np.abs(ordered).view(np.float32), ordered)
    tokens = _LAST_TOKEN.value - (packed & _LAST_TOKEN.value)
    found = (packed != _NOTHING.value) & (packed[:, :1] != _BROKEN.value)
    return Choices(np.where(found, tokens, NO_TOKEN), np.where(found, scores, np.float32(-np.inf)))
