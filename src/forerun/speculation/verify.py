"""Verification: sample, then match."""

from collections.abc import Callable, Iterator

from forerun.speculation.tree import ROOT, DraftTree, NodeId, Token


def accepted_path(tree: DraftTree, sample: Callable[[NodeId], Token]) -> Iterator[tuple[NodeId, Token]]:
    """Yield each node that the target reaches, with the token that it writes there."""
    reached: NodeId | None = ROOT
    while reached is not None:
        token = sample(reached)
        yield reached, token
        reached = tree.child(reached, token)
