"""The target's first layers, run on a tree's nodes while it grows. The pass that checks the tree goes on from there."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.runtime.batch import Guess, Segment
from forerun.runtime.runner import Runner, Start
from forerun.speculation.draft import Draft
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path


class _Node(NamedTuple):
    ancestry: int
    """As a `Guess`'s, and so also where its keys lie."""
    hidden: Tensor


class EarlyExit:
    """Keys and values go to the target's own cache, in the slots that the step's trees were given."""

    def __init__(self, runner: Runner, layers: int) -> None:
        """The model has no recurrent state, since moving a guess's slot would make text of it."""
        self.runner = runner
        self.layers = layers
        self._nodes: dict[SequenceState, dict[Path, _Node]] = {}

    def read(self, tips: Mapping[SequenceState, Sequence[Path]]) -> dict[SequenceState, dict[Path, Tensor]]:
        """The hidden states at these nodes, or at as many as have slots. Ancestors come first, or came earlier."""
        segments, placed = [], []
        for sequence, paths in tips.items():
            masks = {path: node.ancestry for path, node in self._nodes.get(sequence, {}).items()}
            new = []
            for path in paths:
                if path not in masks and len(masks) <= sequence.chunk.spare:
                    masks[path] = masks[path[:-1]] | 1 << (len(masks) - 1) if path else 0
                    new.append(path)
            if new:
                guesses = [Guess(path[-1], masks[path]) for path in new if path]
                segments.append(_segment(sequence, () in new, guesses))
                placed += [(sequence, path, masks[path]) for path in new]
        if segments:
            states = self.runner.run_first(segments, self.layers)
            for (sequence, path, ancestry), hidden in zip(placed, states, strict=True):
                self._nodes.setdefault(sequence, {})[path] = _Node(ancestry, hidden)
        return {
            sequence: {path: self._nodes[sequence][path].hidden for path in paths if path in self._nodes[sequence]}
            for sequence, paths in tips.items()
        }

    def finish(self, drafts: Sequence[Draft]) -> Start | None:
        """Run the rest of a pass's rows as far as the nodes that were read. None if the step has read no node."""
        known, self._nodes = self._nodes, {}
        if not known:
            return None
        done = [self._arrange(draft, known.get(draft.sequence, {})) for draft in drafts]
        segments = [draft.segment() for draft in drafts]
        rest = [
            each._replace(start=each.start + 1, text=(), guesses=each.guesses[len(rows) - 1 :]) if rows else each
            for each, rows in zip(segments, done, strict=True)
        ]
        if unread := [segment for segment in rest if segment.rows]:
            states = self.runner.run_first(unread, self.layers).split([segment.rows for segment in rest])
            done = [[*rows, more] for rows, more in zip(done, states, strict=True)]
        return Start(self.layers, torch.cat([rows for each in done for rows in each]))

    def _arrange(self, draft: Draft, known: Mapping[Path, _Node]) -> list[Tensor]:
        """Puts the tree's nodes that have been read first, and moves their keys along. Returns their hidden states."""
        if not known:
            return []
        nodes = {path: node for node, path in enumerate(draft.tree.paths)}
        kept = {path: node for path, node in known.items() if path in nodes}
        read = [path for path in kept if path]
        slots = [kept[path].ancestry.bit_length() - 1 for path in read]
        self.runner.cache.commit(_segment(draft.sequence, True), slots)
        draft.tree = draft.tree.pruned([nodes[path] for path in [*read, *(path for path in nodes if path not in kept)]])
        return [node.hidden[None] for node in kept.values()]


def _segment(sequence: SequenceState, with_root: bool, guesses: Sequence[Guess] = ()) -> Segment:
    chunk = sequence.chunk
    text = sequence.tokens[-1:] if with_root else []
    start = len(sequence.tokens) - len(text)
    return Segment(chunk.pages, start, text, guesses, chunk.window_pages, is_long=chunk.is_long)
