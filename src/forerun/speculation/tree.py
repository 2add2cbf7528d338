"""The tree of guesses that one pass of the target checks."""

from collections.abc import Iterable

Token = int
NodeId = int
Path = tuple[Token, ...]
"""The guesses from the root, which is not one of them, down to a node."""


class DraftTree:
    """The root stands for the last accepted token. A parent's id is always below its children's.

    A node's position is the root's plus its depth; it attends to the accepted text and to its ancestors.
    """

    root: NodeId = 0

    def __init__(self) -> None:
        self.paths: list[Path] = [()]
        self.parents: list[NodeId] = [-1]
        self.sources = [""]
        self.reach = [1.0]
        """Each node's estimated chance that the target writes its whole path."""
        self._chances = [1.0]
        self._children: list[dict[Token, NodeId]] = [{}]

    def __len__(self) -> int:
        return len(self.paths)

    def child(self, node: NodeId, token: Token) -> NodeId | None:
        return self._children[node].get(token)

    def guess(self, parent: NodeId, token: Token, chance: float, source: str) -> NodeId:
        """Add a child that follows its parent with this chance, or revise the chance of one that is there."""
        node = self._children[parent].setdefault(token, len(self))
        if node == len(self):
            self.paths.append((*self.paths[parent], token))
            self.parents.append(parent)
            self.sources.append(source)
            self.reach.append(0.0)
            self._chances.append(0.0)
            self._children.append({})
        self._chances[node] = chance
        self._update_reach(node)
        return node

    def _update_reach(self, node: NodeId) -> None:
        self.reach[node] = self.reach[self.parents[node]] * self._chances[node]
        for child in self._children[node].values():
            self._update_reach(child)

    def pruned(self, kept: Iterable[NodeId]) -> "DraftTree":
        """A tree of the root and these nodes, in this order. Each must come after its parent."""
        tree = DraftTree()
        renamed = {self.root: tree.root}
        for node in kept:
            parent = renamed[self.parents[node]]
            renamed[node] = tree.guess(parent, self.paths[node][-1], self._chances[node], self.sources[node])
        return tree

    def ancestries(self) -> list[int]:
        """For each node, a mask with bit `n - 1` set for every guess n on its path."""
        masks = [0]
        for node in range(1, len(self)):
            masks.append(masks[self.parents[node]] | 1 << (node - 1))
        return masks
