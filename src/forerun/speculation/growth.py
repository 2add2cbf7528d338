"""A tree while the controller grows it: every candidate that could be worth a row, most of which will be pruned."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from forerun.speculation.calibration import Calibration, Opinions
from forerun.speculation.candidates import Candidate
from forerun.speculation.draft import Draft
from forerun.speculation.tree import ROOT, DraftTree, NodeId, Path, Token

_PINNED = 1000.0  # more tokens than any step's rows can cost


class Growth:
    """Merges the guesses of several drafters into one tree, with calibrated chances.

    A step adds hundreds of candidates, so a node is only an entry in a few lists. Parents come before their children.
    """

    def __init__(
        self, draft: Draft, calibration: Calibration, ranks: Mapping[str, int], fee: float, floor: float
    ) -> None:
        """The drafter of the lowest rank is the best informed.

        A guess costs `fee` tokens beside the price of its row, and none is kept whose reach is under `floor`.
        """
        self.draft = draft
        self.sequence = draft.sequence
        self.fee = fee
        self.paths: list[Path] = [()]
        self.parents: list[NodeId] = [-1]
        self.reach = [1.0]
        self.asked: dict[str, set[NodeId]] = {name: set() for name in ranks}
        self._calibration = calibration
        self._ranks = ranks
        self._floor = floor
        self._pinned: set[NodeId] = set()
        self._opinions: dict[NodeId, Opinions] = {}
        self._chances: dict[NodeId, dict[Token, float]] = {}
        self._children: dict[NodeId, dict[Token, NodeId]] = {}
        self._ranking: tuple[list[NodeId], list[float]] | None = None

    def open(self, nodes: list[NodeId], name: str) -> list[NodeId]:
        """Those to which this drafter may still add children."""
        asked, paths, deepest = self.asked[name], self.paths, self.draft.max_depth
        return [node for node in nodes if node not in asked and len(paths[node]) < deepest]

    def pin(self, nodes: Sequence[NodeId]) -> None:
        """They and their ancestors must be verified, whatever they turn out to be worth."""
        for node in nodes:
            while node > ROOT and node not in self._pinned:
                self._pinned.add(node)
                node = self.parents[node]
        self._ranking = None

    def ranking(self) -> tuple[list[NodeId], list[float]]:
        """The guesses that fit the tree and repay their fee, best first, and their fees less their reach."""
        if self._ranking is None:
            fee = self.fee
            losses = [fee - reach for reach in self.reach]
            for node in self._pinned:
                losses[node] -= _PINNED
            nodes = sorted(range(1, len(losses)), key=losses.__getitem__)[: self.draft.max_nodes]
            losses = [losses[node] for node in nodes]
            count = bisect_left(losses, 0.0)
            self._ranking = nodes[:count], losses[:count]
        return self._ranking

    def chances_by(self, name: str, node: NodeId) -> list[float]:
        """The chances of one drafter's candidates after a node, highest first, with no credit for another's."""
        opinions = self._opinions.get(node, [])
        own = [opinion for opinion in opinions if opinion[0] == name]
        if not own:
            return []
        chances = self._chances[node] if len(opinions) == 1 else self._calibration.forecast(self.sequence, own)
        return sorted(chances.values(), reverse=True)

    def unsettled(self, node: NodeId) -> float:
        """The node's reach, times the share of its usual gain that a model would bring. A sure lookup spares it.

        That is more than the chance that the guesses there all miss, since a model also tells which to build on.
        """
        if node not in self._chances:
            return self.reach[node]
        foreseen = 0.0
        for chance in self._chances[node].values():
            foreseen += chance
        return self.reach[node] * (1 - foreseen * foreseen * foreseen)

    def add(self, node: NodeId, name: str, candidates: list[Candidate]) -> None:
        self.asked[name].add(node)
        if not candidates:
            return
        if node not in self._opinions:
            self._opinions[node], self._children[node] = [], {}
        opinions, ranks = self._opinions[node], self._ranks
        opinions.insert(sum(ranks[other] < ranks[name] for other, _ in opinions), (name, candidates))
        self._chances[node] = self._calibration.forecast(self.sequence, opinions)
        self._spread(node)
        self._ranking = None

    def _spread(self, node: NodeId) -> None:
        """Hand the node's reach down to its candidates."""
        paths, reach, children = self.paths, self.reach, self._children[node]
        own, floor, stop_tokens = reach[node], self._floor, self.sequence.admission.stop_tokens
        for token, chance in self._chances[node].items():
            if token in children:
                child = children[token]
                reach[child] = own * chance
                if child in self._chances:
                    self._spread(child)
            elif own * chance > floor and token not in stop_tokens:  # nothing follows one, so its row would be wasted
                children[token] = len(paths)
                paths.append((*paths[node], token))
                reach.append(own * chance)
                self.parents.append(node)

    def pruned(self, count: int) -> DraftTree:
        """The tree of the best guesses. Each is credited to the drafter that was surest of it."""
        tree, renamed = DraftTree(), {ROOT: ROOT}
        for node in sorted(self.ranking()[0][:count]):
            parent, token = self.parents[node], self.paths[node][-1]
            opinions = self._opinions[parent]
            source = opinions[0][0] if len(opinions) == 1 else _surest(opinions, token)
            renamed[node] = tree.guess(renamed[parent], token, self._chances[parent][token], source)
        return tree

    def learn(self, written: Sequence[Token]) -> None:
        """Score the forecasts along the text that was written. Pruned candidates teach as much as verified ones."""
        node: NodeId | None = ROOT
        for token in written:
            if node is None or node not in self._chances:
                return
            self._calibration.learn(self.sequence, self._opinions[node], self._chances[node], token)
            node = self._children[node].get(token)


def _surest(opinions: Opinions, token: Token) -> str:
    source, most = "", -1.0
    for name, candidates in opinions:
        for listed, confidence, _ in candidates:
            if listed == token and confidence > most:
                source, most = name, confidence
    return source
