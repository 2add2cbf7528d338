"""The states that a head with an early exit reads. Computing them anew lets one dataset serve every exit."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from forerun.drafters.head.network import unit_scale
from forerun.paging.layout import CacheSizes, pages_for
from forerun.runtime.batch import Segment, build_batch
from forerun.runtime.cache import allocate
from forerun.runtime.model import Model
from forerun.training.dataset import Example

_ROWS = 96  # in a pass: enough to use the arithmetic, and few enough to give way to a request


def exit_states(target: Model, layers: int, examples: Sequence[Example]) -> Tensor:
    """[rows of all the examples, width], with a mean square of 1. A rejected guess has none, and gets NaN."""
    spec, device = target.spec, target.ops.device
    pages = pages_for(max(len(example.tokens) for example in examples))
    kinds = {kind: min(count, layers) for kind, count in spec.body.state.items()}
    state = allocate(target.ops, kinds, CacheSizes(pages, spec.window, pages), spec.dtype)
    counts = [len(example.hidden) for example in examples]
    states = torch.full((sum(counts), spec.hidden_size), math.nan, dtype=torch.float16)
    for example, rows in zip(examples, states.split(counts), strict=True):
        pieces, is_long = [], len(example.tokens) > (spec.short_context or math.inf)
        for start in range(0, len(example.tokens), _ROWS):
            segment = Segment(range(pages), start, example.tokens[start : start + _ROWS], is_long=is_long)
            batch = build_batch([segment], device)
            pieces.append(unit_scale(target.run_first(batch, state, layers)).half())
        rows[: example.text_rows] = torch.cat(pieces)[-example.text_rows :]
    return states
