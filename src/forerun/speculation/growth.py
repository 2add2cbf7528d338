"""A tree while the controller grows it: every candidate so far, most of which will be pruned."""

from collections.abc import Sequence

from forerun.speculation.calibration import Calibration, Forecast
from forerun.speculation.drafter import Candidate
from forerun.speculation.policy import Draft
from forerun.speculation.tree import DraftTree, NodeId, Token


class Growth:
    """Merges the guesses of several drafters into one tree, with calibrated chances."""

    def __init__(self, draft: Draft, calibration: Calibration, names: Sequence[str]) -> None:
        self.draft = draft
        self.sequence = draft.sequence
        self.tree = DraftTree()
        self.pinned: set[NodeId] = set()
        """Nodes that must be verified whatever they turn out to be worth."""
        self.asked: dict[str, set[NodeId]] = {name: set() for name in names}
        self._calibration = calibration
        self._opinions: dict[NodeId, dict[str, Sequence[Candidate]]] = {}
        self._forecasts: dict[NodeId, dict[Token, Forecast]] = {}

    def is_open(self, node: NodeId, name: str) -> bool:
        """Whether this drafter may still add children to the node."""
        return node not in self.asked[name] and len(self.tree.paths[node]) < self.draft.max_depth

    def chances_by(self, name: str, node: NodeId) -> list[float]:
        """The chances of one drafter's candidates after a node, highest first, with no credit for another's."""
        opinions = self._opinions.get(node, {})
        if name not in opinions:
            return []
        forecasts = self._forecasts[node]
        if len(opinions) > 1:
            forecasts = self._calibration.forecast(self.sequence, {name: opinions[name]})
        return sorted([forecast.chance for forecast in forecasts.values()], reverse=True)

    def doubt(self, node: NodeId) -> float:
        """About how much of its usual gain a model would bring after a node. Where lookup is sure, it is spared.

        It is more than the chance that the guesses there all miss, since a model also tells which to build on.
        """
        return 1 - sum([forecast.chance for forecast in self._forecasts.get(node, {}).values()]) ** 3

    def add(self, node: NodeId, name: str, candidates: Sequence[Candidate]) -> None:
        self.asked[name].add(node)
        if not candidates:
            return
        known = self._opinions.get(node, {}) | {name: candidates}
        self._opinions[node] = {drafter: known[drafter] for drafter in self.asked if drafter in known}
        self._forecasts[node] = self._calibration.forecast(self.sequence, self._opinions[node])
        for token, forecast in self._forecasts[node].items():
            if token not in self.sequence.admission.stop_tokens:  # nothing follows one, so its row would be wasted
                self.tree.sources[self.tree.guess(node, token, forecast.chance, name)] = forecast.source

    def learn(self, written: Sequence[Token]) -> None:
        """Score the forecasts along the text that was written. Pruned candidates teach as much as verified ones."""
        node: NodeId | None = self.tree.root
        for token in written:
            if node is None or node not in self._forecasts:
                return
            self._calibration.learn(self.sequence, self._forecasts[node], token)
            node = self.tree.child(node, token)
