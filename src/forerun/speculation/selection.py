"""Which guesses are worth their rows."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from forerun.runtime.cost import Load, PassCost
from forerun.speculation.growth import Growth
from forerun.speculation.tree import NodeId

Offer = tuple[float, Growth, NodeId]
"""A guess that a node might get, by its reach."""

_PINNED = 1000.0  # more tokens than any step's rows can cost
_MARGIN = 0.04  # of a plain step's tokens: costs are known no better, so a smaller gain may be a loss
_LEAST_GAIN = 0.01  # tokens; keeps noise in the measured costs from buying hopeless rows


class Selection(NamedTuple):
    value: float
    """Expected tokens from the guesses, less the tokens that their time would have bought."""
    nodes: list[tuple[Growth, NodeId]]
    """Parents come before their children."""
    tips: list[tuple[Growth, NodeId]]
    """The nodes whose offers were taken."""


class Prices:
    """One step's costs, in tokens: seconds times the recent throughput."""

    def __init__(self, cost: PassCost, load: Load, throughput: float) -> None:
        """`load` is the step without guesses, prompts included."""
        self.throughput = throughput
        self.sequences = sum(rows == 1 for rows, _ in load)
        """Those that decode."""
        self._cost = cost
        self._rows = sum(rows for rows, _ in load)
        self._base = cost.rows(self._rows)

    def rows(self, extra: int) -> float:
        return self.throughput * max(self._cost.rows(self._rows + extra) - self._base, 0.0)

    def next_rows(self, extra: int) -> float:
        """The mean price of the few rows after `extra`. One row's alone would show every step of the kernels' tiles."""
        return (self.rows(extra + 4) - self.rows(extra)) / 4

    def select(self, growths: Sequence[Growth], offers: Sequence[Offer] = ()) -> Selection:
        """The best guesses for the whole batch, among the trees' nodes and any that a drafter might add.

        No node is likelier than its parent, so the best n nodes always form trees, and only n is left to choose.
        """
        fees = {g: self.throughput * self._cost.attending(len(g.sequence.tokens)) + _LEAST_GAIN for g in growths}
        ranked = [
            (reach - fees[g] + _PINNED * (node in g.pinned), g, node, True)
            for g in growths
            for node, reach in enumerate(g.tree.reach)
            if node and (reach > fees[g] or node in g.pinned)
        ]
        ranked += [(reach - fees[g], g, node, False) for reach, g, node in offers if reach > fees[g]]
        ranked.sort(key=itemgetter(0), reverse=True)
        room = {g: g.draft.max_nodes for g in growths}
        taken = []
        total, best = 0.0, _MARGIN * self.sequences
        count = 0
        for worth, growth, node, real in ranked:
            if room[growth]:
                room[growth] -= 1
                taken.append((growth, node, real))
                total += worth
                if (value := total - self.rows(len(taken))) > best:
                    best, count = value, len(taken)
        return Selection(
            best,
            [(growth, node) for growth, node, real in taken[:count] if real],
            [(growth, node) for growth, node, real in taken[:count] if not real],
        )
