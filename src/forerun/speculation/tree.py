"""The tree of guesses that one pass of the target checks."""

from collections.abc import Iterable

Token = int
NodeId = int
Path = tuple[Token, ...]
"""The guesses from the root, which is not one of them, down to a node."""

ROOT: NodeId = 0


class DraftTree:
    """The root stands for the last accepted token. A parent's id is always below its children's.

    A node's position is the root's plus its depth; it attends to the accepted text and to its ancestors.
    """

    def __init__(self) -> None:
        self.paths: list[Path] = [()]
        self.parents: list[NodeId] = [-1]
        self.sources = [""]
        self.reach = [1.0]
        """Each node's estimated chance that the target writes its whole path."""
        self._chances = [1.0]
        self._children: dict[tuple[NodeId, Token], NodeId] = {}

    def __len__(self) -> int:
        return len(self.paths)

    def child(self, node: NodeId, token: Token) -> NodeId | None:
        return self._children.get((node, token))

    def guess(self, parent: NodeId, token: Token, chance: float, source: str) -> NodeId:
        """Add a child that follows its parent with this chance, unless it is there."""
        paths = self.paths
        node = self._children.setdefault((parent, token), len(paths))
        if node == len(paths):
            paths.append((*paths[parent], token))
            self.parents.append(parent)
            self.sources.append(source)
            self.reach.append(self.reach[parent] * chance)
            self._chances.append(chance)
        return node

    def pruned(self, kept: Iterable[NodeId]) -> "DraftTree":
        """A tree of the root and these nodes, in this order. Each must come after its parent."""
        tree = DraftTree()
        renamed = {ROOT: ROOT}
        for node in kept:
            parent = renamed[self.parents[node]]
            renamed[node] = tree.guess(parent, self.paths[node][-1], self._chances[node], self.sources[node])
        return tree

    def ancestries(self) -> list[int]:
        """For each node, a mask with bit `n - 1` set for every guess n on its path."""
        masks = [0]
        for place, parent in enumerate(self.parents[1:]):
            masks.append(masks[parent] | 1 << place)
        return masks
