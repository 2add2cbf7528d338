"""Chooses how many threads to use, by timing a few counts on this machine."""

import functools
import time
from collections.abc import Mapping, Sequence

import numpy as np

from forerun.ops.cpu import _core
from forerun.ops.cpu.seats import seats_for
from forerun.ops.topology import Core

_WIDTH = 4096  # of a square matrix, which takes 9 MB in int4: an ordinary job of an 8B model
_ROWS = (1, 8)  # one is bound by memory, and the other by arithmetic
_ROUNDS = 3
_LEAST_HALVED = 16  # fewer cores seldom have more threads than their memory can feed
_CLEAR_GAIN = 0.9  # fewer threads must take less than this share of the time, so that noise does not idle cores


def candidate_counts(most: int, cores: Sequence[Core]) -> list[int]:
    """All threads; those of the performance cores; and half of those, if they are many. The largest comes first."""
    performance = min(sum(not core.efficiency for core in cores), most) or most
    return sorted({most, performance, performance // 2 if performance >= _LEAST_HALVED else most}, reverse=True)


def fastest_count(seconds: Mapping[int, float]) -> int:
    """The largest count that no other clearly beats."""
    return max(count for count, taken in seconds.items() if _CLEAR_GAIN * taken <= min(seconds.values()))


@functools.cache
def timed_threads(isa: str, most: int, cores: tuple[Core, ...]) -> int:
    counts = candidate_counts(most, cores)
    return fastest_count(time_counts(isa, counts, cores)) if len(counts) > 1 else most


def time_counts(isa: str, counts: Sequence[int], cores: Sequence[Core]) -> dict[int, float]:
    """Seconds for a sweep over one matrix for each thread of the first count, which is more than the caches hold."""
    teams = {count: _core.Core(isa, seats_for(count, cores)) for count in counts}
    zeros = [(np.zeros((_WIDTH, 2 * _WIDTH), np.uint8), _core.Storage.bfloat16)]
    pack = teams[counts[0]].pack
    matrices = [pack(zeros, _WIDTH, _core.Storage.int4, None, _core.Activation.none) for _ in range(counts[0])]
    operands = [np.ones((2, rows, _WIDTH), np.float32) for rows in _ROWS]

    def sweep(core: _core.Core) -> float:
        began = time.perf_counter()
        for x, y in operands:
            for matrix in matrices:
                core.linear(x, matrix, y)
        return time.perf_counter() - began

    rounds = [{count: sweep(core) for count, core in teams.items()} for _ in range(_ROUNDS)]
    return {count: min(times[count] for times in rounds) for count in counts}
