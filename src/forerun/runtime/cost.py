"""What a pass costs on this machine."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

Load = Sequence[tuple[int, int]]
"""For each sequence of a pass: its rows, and the tokens that they attend to."""

_TABLE_ROWS = 64  # each count up to a whole tree has a cost of its own; larger passes go by a straight line
_LONGEST_CHAIN = 6  # a longer chain adds too little to change the estimate of a drafter's saving
_OUTLIER = 1.6  # a pass that takes this many times its estimate was probably interrupted
_OUTLIERS_BELIEVED = 3  # so many in a row mean that the machine has changed
_STALE = 1.5  # how far the common scale may drift before the table's shape is in doubt too
# How much of a pass's error, as a power of its ratio to the estimate, goes into each term. Timing noise affects all row
# counts alike, so most goes into the common scale. Noise never speeds a pass up, so a far quicker one counts for more.
_SCALE_RATE, _QUICK_SCALE_RATE, _COUNT_RATE, _SLOPE_RATE = 0.25, 0.5, 0.06, 0.5
_FADING, _FADING_PASSES = 0.115, 4  # every 4 passes, so that a count's correction halves in about 23


class KeyCost(NamedTuple):
    """What some layers spend on each token that they see."""

    read: float
    """The size of its keys and values, as a share of the weights that a pass reads."""
    use: float
    """One row's arithmetic on it, as a share of its arithmetic on the weights."""
    window: int | None = None


class PassCost:
    """Seconds by rows and context: measured at start-up, then kept current by the passes that really run."""

    def __init__(self, seconds: Mapping[int, float], keys: Sequence[KeyCost] = ()) -> None:
        rows = sorted(seconds)
        # Noise only ever adds time, so no pass costs more than a larger one did.
        times = np.minimum.accumulate([seconds[count] for count in reversed(rows)])[::-1]
        # What a row costs past the largest pass measured. Never nothing, or no real pass could correct it.
        half, mean = rows[-1] / 2, float(times[-1]) / rows[-1]
        self._row = float(np.clip((times[-1] - np.interp(half, rows, times)) / half, mean / 4, mean))
        counts = np.arange(_TABLE_ROWS + 1)
        self._table: list[float] = (np.interp(counts, rows, times) + self._row * (counts - rows[-1]).clip(0)).tolist()
        self._measured: dict[int, float] = {}
        """What the table first said, for the counts that real passes have changed."""
        self._keys = [(each.read * self._table[1], each.use * self._row, each.window or math.inf) for each in keys]
        self._scale, self._passes = 1.0, 0
        self._outliers: list[float] = []

    def rows(self, count: int) -> float:
        """Seconds that the weights take."""
        if count <= _TABLE_ROWS:
            return self._scale * self._table[count]
        return self._scale * (self._table[-1] + self._row * (count - _TABLE_ROWS))

    def curve(self, first: int) -> list[float]:
        """The same for `first` rows, one more, and so on until the cost goes on in a straight line."""
        scale, end = self._scale, max(first, _TABLE_ROWS + 1)
        return [scale * seconds for seconds in self._table[first:]] + [self.rows(end), self.rows(end + 1)]

    def attending(self, context: int) -> float:
        """Seconds that one more row of a sequence spends on that sequence's context."""
        seconds = 0.0
        for _, use, window in self._keys:
            seconds += use * (context if context < window else window)
        return self._scale * seconds

    def seconds(self, load: Load) -> float:
        count, keys = 0, 0.0
        for rows, context in load:
            count += rows
            for read, use, window in self._keys:
                keys += (context if context < window else window) * (read + rows * use)
        return self.rows(count) + self._scale * keys

    @property
    def stale(self) -> bool:
        """Passes are far from what was measured, so the machine has changed, and with it where rows stop being free."""
        return not 1 / _STALE < self._scale < _STALE

    def observe(self, load: Load, seconds: float) -> None:
        """Learn from a pass. One that took far too long is believed only if the next ones do too."""
        ratio = seconds / self.seconds(load)
        count = sum(rows for rows, _ in load)
        if ratio > _OUTLIER:
            self._outliers.append(ratio)
            if len(self._outliers) < _OUTLIERS_BELIEVED:
                return
            ratio = statistics.median(self._outliers)
        self._outliers.clear()
        if count > _TABLE_ROWS:
            self._row *= ratio**_SLOPE_RATE
            return
        self._scale *= ratio ** (_QUICK_SCALE_RATE if ratio * _OUTLIER < 1 else _SCALE_RATE)
        table = self._table
        self._measured.setdefault(count, table[count])
        table[count] *= ratio**_COUNT_RATE
        # A row count that noise has made to look dear is never tried again, so what was learnt must fade.
        self._passes += 1
        if not self._passes % _FADING_PASSES:
            for rows, measured in self._measured.items():
                table[rows] += _FADING * (measured - table[rows])


def chain_saving(acceptance: float, target: PassCost, batch: int = 1, call: float = 0.0, levels: int = 1) -> float:
    """Seconds that the best chain saves on each token, if a `call` of the drafter guesses so many `levels`."""
    plain = best = target.rows(batch)
    tokens = 1.0
    for depth in range(1, _LONGEST_CHAIN + 1):
        tokens += acceptance**depth
        best = min(best, (target.rows(batch * (depth + 1)) + math.ceil(depth / levels) * call) / tokens)
    return (plain - best) / batch
