"""Trees of one fixed shape, to compare the controller with, and for installs that lack it."""

import sys
from collections.abc import Sequence

from forerun.ops.types import NO_TOKEN
from forerun.runtime.cost import Load
from forerun.speculation.draft import Draft
from forerun.speculation.drafter import Drafter
from forerun.speculation.policy import Policy
from forerun.speculation.tree import ROOT, DraftTree, Path


class FixedShape(Policy):
    """Gives every node at depth d the drafter's `shape[d]` best candidates, whether or not they pay.

    A tree whose drafter has revised one of its nodes is filled again.
    """

    def __init__(self, drafter: Drafter, shape: Sequence[int]) -> None:
        super().__init__([drafter])
        self._shape = shape

    def draft(self, drafts: Sequence[Draft], load: Load, prefilling: bool) -> None:
        (drafter,) = self.drafters
        growing = [draft for draft in drafts if drafter.backlog(draft.sequence, sys.maxsize) is not None]
        while growing:
            asked = self._fill(growing, drafter)  # a node that a full tree leaves unasked would stay revised for ever
            growing = [d for d in growing if any(path in asked[d] for path in drafter.revised(d.sequence) or ())]
            for draft in growing:
                draft.tree = DraftTree()
        for draft in drafts:
            if len(draft.tree) == 1:
                draft.backoff = "the drafter had no guess"

    def _fill(self, drafts: Sequence[Draft], drafter: Drafter) -> dict[Draft, list[Path]]:
        """Returns the nodes of each tree that the drafter was asked about."""
        asked: dict[Draft, list[Path]] = {draft: [] for draft in drafts}
        starts = dict.fromkeys(drafts, ROOT)  # for each tree that still grows, the first node of its deepest level
        for depth, width in enumerate(self._shape):
            starts = {
                d: first for d, first in starts.items() if first < len(d.tree) <= d.max_nodes and depth < d.max_depth
            }
            if not starts:
                break
            grown = drafter.grow({draft.sequence: draft.tree.paths[first:] for draft, first in starts.items()})
            rows = map(zip, grown.tokens.tolist(), grown.confidences.tolist())
            for draft, first in starts.items():
                tree = draft.tree
                starts[draft] = end = len(tree)
                asked[draft] += tree.paths[first:]
                for parent in range(first, end):
                    room = min(width, draft.max_nodes + 1 - len(tree.paths))
                    for token, confidence in [each for each in next(rows) if each[0] != NO_TOKEN][:room]:
                        tree.guess(parent, token, confidence, drafter.name)
        return asked
