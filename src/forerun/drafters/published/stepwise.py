"""Drafts a level at a time, each node from its token and from the state that its parent ended with."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby

import torch
from torch import Tensor

from forerun.drafters.published.tapped import TappedDrafter
from forerun.runtime.batch import Guess, Segment
from forerun.speculation.candidates import Tips
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path
from forerun.step import MAX_GUESSES, PAGE_SLOTS


@dataclass
class Node:
    ancestry: int
    state: Tensor | None = None


class StepwiseDrafter(TappedDrafter):
    """The `body` turns a feature and a token into the next feature, and the `head` turns that into logits.

    What a step wrote for its guesses is never kept: the accepted tokens are read again, with the target's own states.
    """

    shifted = True
    timed_rows = (1, 2, 4, 8, 16)

    @cached_property
    def _trees(self) -> dict[SequenceState, dict[Path, Node]]:
        return {}

    def logits(self, tips: Tips) -> tuple[Tensor | None, Tips]:
        if new := [sequence for sequence in tips if sequence not in self._trees]:
            for sequence, state in zip(new, self._run_roots(new), strict=True):
                self._trees[sequence] = {(): Node(0, state)}
        while nodes := self._next_nodes(tips):
            parents = self._states([(sequence, path[:-1]) for sequence, path, _ in nodes])
            for (_, _, node), state in zip(nodes, self._run_guesses(nodes, parents), strict=True):
                node.state = state
        answered = {s: [path for path in paths if path in self._trees[s]] for s, paths in tips.items()}
        rows = [(sequence, path) for sequence, paths in answered.items() for path in paths]
        return self._widened(self._head(self._states(rows))) if rows else None, answered

    def _next_nodes(self, tips: Tips) -> list[tuple[SequenceState, Path, Node]]:
        """Give a slot to each tip whose parent has run. They lie in the pages that the target's tree was lent."""
        nodes = []
        for sequence, paths in tips.items():
            tree = self._trees[sequence]
            slots = min(len(sequence.chunk.pages) * PAGE_SLOTS - len(sequence.tokens) + 1, MAX_GUESSES)
            for path in [path for path in paths if path not in tree and path[:-1] in tree][: slots + 1 - len(tree)]:
                tree[path] = Node(tree[path[:-1]].ancestry | 1 << (len(tree) - 1))
                nodes.append((sequence, path, tree[path]))
        return nodes

    def _states(self, rows: Sequence[tuple[SequenceState, Path]]) -> Tensor:
        states = (self._trees[sequence][path].state for sequence, path in rows)
        return torch.stack([state for state in states if state is not None])

    def _run_roots(self, sequences: Sequence[SequenceState]) -> Tensor:
        segments, features = self._text.take(sequences)
        lasts = [end - 1 for end in accumulate(segment.rows for segment in segments)]
        return self._network.run("body", features, self._network.batch(segments))[lasts]

    def _run_guesses(self, nodes: Sequence[tuple[SequenceState, Path, Node]], parents: Tensor) -> Tensor:
        segments = [
            Segment(sequence.chunk.pages, len(sequence.tokens) - 1, [], [Guess(p[-1], n.ancestry) for _, p, n in own])
            for sequence, own in groupby(nodes, key=lambda each: each[0])
        ]
        # A copy, so that a node does not keep all the buffers of its pass alive.
        return self._network.run("body", parents, self._network.batch(segments)).clone()

    def _head(self, states: Tensor) -> Tensor:
        return self._network.run("head", states)

    def _end_step(self, sequence: SequenceState) -> None:
        self._trees.pop(sequence, None)

    def _timed_pass(self, rows: int) -> Tensor:
        network = self._network
        features = torch.ones(rows, network.programs["body"].inputs[0].width, device=network.ops.device)
        batch = network.batch([Segment([0], 0, [0] * rows)])
        return self._head(network.run("body", features, batch, network.scratch))
