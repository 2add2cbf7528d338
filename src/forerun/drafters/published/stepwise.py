"""Drafts a level at a time, each node from its token and from the state that its parent ended with."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.drafters.published.tapped import TappedDrafter
from forerun.paging.layout import PAGE_SLOTS
from forerun.runtime.batch import Segment, TreeSlots
from forerun.speculation.candidates import Tips
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path
from forerun.step import MAX_GUESSES

Node = tuple[SequenceState, Path, int]
"""A guess that is to be run, with its `Guess.ancestry`."""


class _Tree(NamedTuple):
    slots: TreeSlots
    states: dict[Path, Tensor]
    """What each node that has run ended with."""


class StepwiseDrafter(TappedDrafter):
    """The `body` turns a feature and a token into the next feature, and the `head` turns that into logits.

    What a step wrote for its guesses is never kept: the accepted tokens are read again, with the target's own states.
    """

    shifted = True
    timed_rows = (1, 2, 4, 8, 16)

    @cached_property
    def _trees(self) -> dict[SequenceState, _Tree]:
        return {}

    def logits(self, tips: Tips) -> tuple[Tensor | None, Tips]:
        if new := [sequence for sequence in tips if sequence not in self._trees]:
            for sequence, state in zip(new, self._run_roots(new), strict=True):
                self._trees[sequence] = _Tree(TreeSlots(), {(): state})
        while nodes := self._next_nodes(tips):
            parents = self._states([(sequence, path[:-1]) for sequence, path, _ in nodes])
            for (sequence, path, _), state in zip(nodes, self._run_guesses(nodes, parents), strict=True):
                self._trees[sequence].states[path] = state
        answered = {s: [path for path in paths if path in self._trees[s].states] for s, paths in tips.items()}
        rows = [(sequence, path) for sequence, paths in answered.items() for path in paths]
        return self._widened(self._head(self._states(rows))) if rows else None, answered

    def _next_nodes(self, tips: Tips) -> list[Node]:
        """Give a slot to each tip whose parent has run. They lie in the pages that the target's tree was lent."""
        nodes = []
        for sequence, paths in tips.items():
            slots, states = self._trees[sequence]
            room = min(len(sequence.chunk.pages) * PAGE_SLOTS - len(sequence.tokens) + 1, MAX_GUESSES) - slots.used
            new = [path for path in paths if path not in states and path[:-1] in states][:room]
            nodes += [(sequence, path, mask) for path, (_, mask) in zip(new, slots.place(new), strict=True)]
        return nodes

    def _states(self, rows: Sequence[tuple[SequenceState, Path]]) -> Tensor:
        return torch.stack([self._trees[sequence].states[path] for sequence, path in rows])

    def _run_roots(self, sequences: Sequence[SequenceState]) -> Tensor:
        segments, features = self._text.take(sequences)
        lasts = [end - 1 for end in accumulate(segment.rows for segment in segments)]
        return self._network.run("body", features, self._network.batch(segments))[lasts]

    def _run_guesses(self, nodes: Sequence[Node], parents: Tensor) -> Tensor:
        segments = [
            Segment(sequence.chunk.pages, len(sequence.tokens) - 1, [], [(path[-1], mask) for _, path, mask in own])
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
