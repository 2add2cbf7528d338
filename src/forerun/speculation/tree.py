"""The tree of guesses that one pass of the target checks."""

from collections.abc import Iterable
from dataclasses import dataclass, field

Token = int
NodeId = int
Path = tuple[Token, ...]
"""The guesses from the root, which is not one of them, down to a node."""

ROOT: NodeId = 0


@dataclass(slots=True, eq=False)
class DraftTree:
    """Each list has an entry for each node. The root stands for the last accepted token, and parents come first.

    A node's position is the root's plus its depth; it attends to the accepted text and to its ancestors.
    """

    paths: list[Path] = field(default_factory=list[Path]([()]).copy)
    parents: list[NodeId] = field(default_factory=[-1].copy)
    probabilities: list[float] = field(default_factory=[1.0].copy)
    """The estimated probability that the target writes the node's whole path."""
    sources: list[str] = field(default_factory=[""].copy)
    """The name of the drafter that guessed the node."""

    def __len__(self) -> int:
        return len(self.paths)

    def child(self, node: NodeId, token: Token) -> NodeId | None:
        path = (*self.paths[node], token)
        return self.paths.index(path) if path in self.paths else None

    def guess(self, parent: NodeId, token: Token, confidence: float, source: str) -> NodeId:
        """Add a child that follows its parent with this probability. The parent must not have that child yet."""
        self.paths.append((*self.paths[parent], token))
        self.parents.append(parent)
        self.probabilities.append(self.probabilities[parent] * confidence)
        self.sources.append(source)
        return len(self.paths) - 1

    def pruned(self, kept: Iterable[NodeId]) -> "DraftTree":
        """A tree of the root and these nodes, in this order. Each must come after its parent."""
        nodes = [ROOT, *kept]
        return DraftTree(
            [self.paths[node] for node in nodes],
            [-1, *(nodes.index(self.parents[node]) for node in nodes[1:])],
            [self.probabilities[node] for node in nodes],
            [self.sources[node] for node in nodes],
        )
