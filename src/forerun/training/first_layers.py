"""The states that a head with an early exit reads. Computing them anew lets one corpus serve every exit."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from forerun.drafters.head.network import unit_scale
from forerun.runtime.batch import Segment, build_batch
from forerun.runtime.cache import allocate
from forerun.runtime.model import Model
from forerun.step import CacheSizes, pages_for
from forerun.training.corpus import Lesson

_ROWS = 96  # in a pass: enough to use the arithmetic, and few enough to give way to a request


def exit_states(target: Model, layers: int, lessons: Sequence[Lesson]) -> Tensor:
    """[rows of all the lessons, width], with a mean square of 1. A rejected guess has none, and gets NaN."""
    spec, device = target.spec, target.ops.device
    pages = pages_for(max(len(lesson.tokens) for lesson in lessons))
    kinds = {kind: min(count, layers) for kind, count in spec.body.state.items()}
    state = allocate(target.ops, kinds, CacheSizes(pages, spec.window, pages), spec.dtype)
    counts = [len(lesson.hidden) for lesson in lessons]
    states = torch.full((sum(counts), spec.hidden_size), math.nan, dtype=torch.float16)
    for lesson, rows in zip(lessons, states.split(counts), strict=True):
        pieces, is_long = [], len(lesson.tokens) > (spec.short_context or math.inf)
        for start in range(0, len(lesson.tokens), _ROWS):
            segment = Segment(range(pages), start, lesson.tokens[start : start + _ROWS], is_long=is_long)
            batch = build_batch([segment], device)
            pieces.append(unit_scale(target.run_first(batch, state, layers)).half())
        rows[: lesson.text_rows] = torch.cat(pieces)[-lesson.text_rows :]
    return states
