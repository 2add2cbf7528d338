"""Trees of one fixed shape, to compare the controller with."""

import sys
from collections.abc import Sequence

from forerun.runtime.cost import Load
from forerun.speculation.draft import Draft
from forerun.speculation.drafter import Drafter
from forerun.speculation.policy import Policy
from forerun.speculation.tree import ROOT


class FixedShape(Policy):
    """Gives every node at depth d the drafter's `shape[d]` best candidates, whether or not they pay."""

    def __init__(self, drafter: Drafter, shape: Sequence[int]) -> None:
        super().__init__([drafter])
        self._shape = shape

    def draft(self, drafts: Sequence[Draft], load: Load, prefilling: bool) -> None:
        (drafter,) = self.drafters
        levels = {d: [ROOT] for d in drafts if drafter.backlog(d.sequence, sys.maxsize) is not None}
        for depth, width in enumerate(self._shape):
            levels = {d: nodes for d, nodes in levels.items() if len(d.tree) <= d.max_nodes}
            levels = {d: nodes for d, nodes in levels.items() if nodes and depth < d.max_depth}
            if not levels:
                break
            grown = iter(
                drafter.grow({d.sequence: [d.tree.paths[n] for n in nodes] for d, nodes in levels.items()}).rows()
            )
            for draft, nodes in levels.items():
                first = len(draft.tree)
                for node in nodes:
                    for token, confidence, _ in next(grown)[:width]:
                        if len(draft.tree) <= draft.max_nodes:
                            draft.tree.guess(node, token, confidence, drafter.name)
                levels[draft] = list(range(first, len(draft.tree)))
        for draft in drafts:
            if len(draft.tree) == 1:
                draft.backoff = "the drafter had no guess"
