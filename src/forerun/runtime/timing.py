"""Times passes, for the `PassCost` of a target or a drafter."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from forerun.ops import Ops

_ROUNDS = 3  # the first may capture a graph or compile a kernel


def time_pass(ops: Ops, run: Callable[[], object]) -> float:
    """Seconds until the device has finished all that `run` gave it."""
    ops.platform.synchronize()
    began = time.perf_counter()
    run()
    ops.platform.synchronize()
    return time.perf_counter() - began


def time_passes(ops: Ops, run: Callable[[int], object], row_counts: Sequence[int]) -> dict[int, float]:
    """The best time of `run(rows)` for each count. The counts take turns, so that a slow spell hits all alike."""
    seconds = dict.fromkeys(row_counts, math.inf)
    for rows in [*row_counts] * _ROUNDS:
        seconds[rows] = min(seconds[rows], time_pass(ops, partial(run, rows)))
    return seconds
