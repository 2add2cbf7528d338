"""Which guesses are worth their rows."""

from bisect import bisect_left, bisect_right
from itertools import chain
from math import inf
from typing import NamedTuple

from forerun.runtime.cost import Load, PassCost
from forerun.speculation.growth import Growth
from forerun.step import MAX_GUESSES

Offers = dict[Growth, list[float]]
"""The guesses that a drafter might add to each tree, by their reach."""

_MARGIN = 0.04  # of a plain step's tokens: costs are known no better, so a smaller gain may be a loss
_LEAST_GAIN = 0.01  # tokens; keeps noise in the measured costs from buying hopeless rows
_NEXT_ROWS = 4


class Selection(NamedTuple):
    value: float
    """Expected tokens from the guesses, less the tokens that their time would have bought."""
    counts: list[int]
    """How many guesses each tree gets."""
    cutoffs: list[float]
    """For each tree, the fee less the reach of the last that it gets, or -inf if it gets none."""


class Prices:
    """One step's costs, in tokens: seconds times the recent throughput."""

    def __init__(self, cost: PassCost, load: Load, throughput: float) -> None:
        """`load` is the step without guesses, prompts included."""
        self.throughput = throughput
        self.sequences = sum(rows == 1 for rows, _ in load)
        """Those that decode."""
        self._cost = cost
        self._rows = sum(rows for rows, _ in load)
        self._extra = [0.0]
        """The price of each number of further rows, as far as it was needed."""
        self._extend(MAX_GUESSES + _NEXT_ROWS)
        self.floor = min(self._extra[rows] / rows for rows in (2, 4, 8, 16, 32, MAX_GUESSES)) / 2
        """A guess that is worth less could only fill a row that others have paid for."""

    def rows(self, extra: int) -> float:
        self._extend(extra)
        return self._extra[extra]

    def next_rows(self, extra: int) -> float:
        """The mean price of the few rows after `extra`. One row's alone would show every step of the kernels' tiles."""
        return (self._extra[extra + _NEXT_ROWS] - self._extra[extra]) / _NEXT_ROWS

    def fee(self, context: int) -> float:
        """What a guess costs beside its row."""
        return self.throughput * self._cost.attending(context) + _LEAST_GAIN

    def select(self, growths: list[Growth], offers: Offers | None = None) -> Selection:
        """The best guesses for the whole batch, among the trees' nodes and any that a drafter might add.

        No node is likelier than its parent, so the best n nodes always form trees, and only n is left to choose.
        """
        each = []
        for growth in growths:
            losses = growth.ranking()[1]
            if offers and growth in offers:
                fee = growth.fee
                losses = sorted(losses + [fee - reach for reach in offers[growth] if reach > fee])
                del losses[growth.draft.max_nodes :]
            each.append(losses)
        ranked = each[0] if len(each) == 1 else sorted(chain.from_iterable(each))
        self._extend(len(ranked))
        count, least, total, extra = 0, -_MARGIN * self.sequences, 0.0, self._extra
        for rows, loss in enumerate(ranked):
            total += loss
            if total + extra[rows + 1] < least:
                count, least = rows + 1, total + extra[rows + 1]

        if len(each) == 1 or not count:
            return Selection(-least, [count] * len(each), [ranked[count - 1] if count else -inf] * len(each))
        last = ranked[count - 1]
        ties = count - bisect_left(ranked, last)
        counts, cutoffs = [], []
        for losses in each:
            better = bisect_left(losses, last)
            taken = min(bisect_right(losses, last, better), better + ties)
            ties -= taken - better
            counts.append(taken)
            cutoffs.append(losses[taken - 1] if taken else -inf)
        return Selection(-least, counts, cutoffs)

    def _extend(self, extra: int) -> None:
        if extra >= len(self._extra):
            base, throughput = self._cost.rows(self._rows), self.throughput
            seconds = self._cost.each(self._rows + len(self._extra), self._rows + extra + 1)
            self._extra += [throughput * (each - base) if each > base else 0.0 for each in seconds]
