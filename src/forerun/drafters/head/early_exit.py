"""The target's first layers, run on a tree's nodes while it grows. The pass that checks the tree goes on from there."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.runtime.batch import Segment, TreeSlots
from forerun.runtime.runner import Runner, Start
from forerun.speculation.draft import Draft
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path


class _Tree(NamedTuple):
    """The nodes of one sequence that have been read in this step."""

    slots: TreeSlots
    hidden: dict[Path, Tensor]


class EarlyExit:
    """Keys and values go to the target's own cache, in the slots that the step's trees were given."""

    def __init__(self, runner: Runner, layers: int) -> None:
        """The model has no recurrent state, since moving a guess's slot would make text of it."""
        self.runner = runner
        self.layers = layers
        self._trees: defaultdict[SequenceState, _Tree] = defaultdict(lambda: _Tree(TreeSlots(), {}))

    def read(self, tips: Mapping[SequenceState, Sequence[Path]]) -> dict[SequenceState, dict[Path, Tensor]]:
        """The hidden states at these nodes, or at as many as have slots. Ancestors come first, or came earlier."""
        segments, placed = [], []
        for sequence, paths in tips.items():
            slots, hidden = self._trees[sequence]
            root: list[Path] = [()] if () in paths and () not in hidden else []
            new = [path for path in paths if path not in slots.masks][: sequence.chunk.spare - slots.used]
            if root or new:
                segments.append(_segment(sequence, bool(root), slots.place(new)))
                placed += [(hidden, path) for path in root + new]
        if segments:
            for (hidden, path), state in zip(placed, self.runner.run_first(segments, self.layers), strict=True):
                hidden[path] = state
        read = {sequence: self._trees[sequence].hidden for sequence in tips}
        return {s: {path: read[s][path] for path in paths if path in read[s]} for s, paths in tips.items()}

    def finish(self, drafts: Sequence[Draft]) -> Start | None:
        """Run the rest of a pass's rows as far as the nodes that were read. None if the step has read no node."""
        known = dict(self._trees)
        self._trees.clear()
        if not known:
            return None
        done = [self._arrange(draft, known[draft.sequence]) if draft.sequence in known else [] for draft in drafts]
        segments = [draft.segment() for draft in drafts]
        rest = [
            each._replace(start=each.start + 1, text=(), guesses=each.guesses[len(rows) - 1 :]) if rows else each
            for each, rows in zip(segments, done, strict=True)
        ]
        if unread := [segment for segment in rest if segment.rows]:
            states = self.runner.run_first(unread, self.layers).split([segment.rows for segment in rest])
            done = [[*rows, more] for rows, more in zip(done, states, strict=True)]
        return Start(self.layers, torch.cat([rows for each in done for rows in each]))

    def _arrange(self, draft: Draft, known: _Tree) -> list[Tensor]:
        """Puts the tree's nodes that have been read first, and moves their keys along. Returns their hidden states."""
        nodes = {path: node for node, path in enumerate(draft.tree.paths)}
        kept = [path for path in known.hidden if path in nodes]  # the root is the first
        self.runner.cache.commit(_segment(draft.sequence, True), [known.slots.slot(path) for path in kept[1:]])
        unread = [path for path in draft.tree.paths[1:] if path not in known.hidden]
        draft.tree = draft.tree.pruned([nodes[path] for path in kept[1:] + unread])
        return [known.hidden[path][None] for path in kept]


def _segment(sequence: SequenceState, with_root: bool, guesses: Sequence[tuple[int, int]] = ()) -> Segment:
    chunk = sequence.chunk
    text = sequence.tokens[-1:] if with_root else []
    start = len(sequence.tokens) - len(text)
    return Segment(chunk.pages, start, text, guesses, chunk.window_pages, is_long=chunk.is_long)
