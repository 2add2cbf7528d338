"""Drafts a whole block in one pass. The rest of a step's tree is then read off that block's logits."""

from collections.abc import Container, Sequence
from functools import cached_property
from itertools import groupby
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from forerun.drafters.published.base import Published
from forerun.drafters.published.network import TIMED_PAGES
from forerun.drafters.published.tapped import TappedDrafter
from forerun.ops.state import State
from forerun.paging.layout import PAGE_SLOTS
from forerun.runtime.batch import Segment
from forerun.speculation.candidates import Tips
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path

_MOST_KEPT_ROWS = 1024  # of logits in one step; memory is set aside for no more


class Shape(NamedTuple):
    size: int
    """The block's rows: the text's last token, and then masks."""
    mask_token: int
    first_row: int
    """The one that gives the first guess."""
    causal: Sequence[bool]
    """For each layer, whether a row sees only those before it."""

    @property
    def guesses(self) -> int:
        return self.size - self.first_row


class _EveryPath:
    def __contains__(self, path: object) -> bool:
        return True


def kept_rows(sequences: int, guesses: int) -> int:
    """Most rows of logits that a step keeps. In a larger batch, the later sequences get no block."""
    return min(sequences, _MOST_KEPT_ROWS // guesses) * guesses


class BlockwiseDrafter(TappedDrafter):
    """`keys` stores the text's keys, and `embed`, `body` and `head` give a block's logits.

    If there is a `bias`, it is added to them for each node, by that node's token.
    """

    kind: "BlockLayout"
    shifted = False
    timed_rows = (1, 2)

    @property
    def levels(self) -> int:  # type: ignore[override]
        return self.kind.shape.guesses

    @cached_property
    def _blocks(self) -> dict[SequenceState, Tensor]:
        return {}

    def ready(self, sequence: SequenceState) -> Container[Path]:
        return _EveryPath() if sequence in self._blocks else ()

    def backlog(self, sequence: SequenceState, allowance: int) -> int | None:
        """It counts none, since a row of the text costs next to nothing beside a block."""
        slots = len(sequence.tokens) - 1 + self.kind.shape.size
        fits = slots <= len(sequence.chunk.pages) * PAGE_SLOTS
        return 0 if fits and super().backlog(sequence, allowance) is not None else None

    def logits(self, tips: Tips) -> tuple[Tensor | None, Tips]:
        network, blocks = self._network, self._blocks
        if new := [s for s in tips if s not in blocks][: _MOST_KEPT_ROWS // self.levels - len(blocks)]:
            self._text.store(new)
            segments = [self._block(each.chunk.pages, len(each.tokens) - 1, each.tokens[-1]) for each in new]
            blocks |= zip(new, self._run(segments, network.state).split(self.levels), strict=True)
        answered = {s: [path for path in paths if len(path) < self.levels] for s, paths in tips.items() if s in blocks}
        rows = [(sequence, path) for sequence, paths in answered.items() for path in paths]
        if not rows:
            return None, answered
        kept = torch.stack([blocks[sequence][len(path)] for sequence, path in rows])
        previous = [path[-1] if path else sequence.tokens[-1] for sequence, path in rows]
        return self._widened(self._node_logits(kept, previous)), answered

    def _head(self, states: Tensor) -> Tensor:
        """What is kept of a block's rows until the step ends."""
        return self._network.run("head", states)

    def _node_logits(self, rows: Tensor, previous: Sequence[int]) -> Tensor:
        """From what `_head` gave for each node's depth, and the node's own token."""
        return rows + self._run_on_tokens("bias", previous) if "bias" in self._network.programs else rows

    def _run_on_tokens(self, program: str, tokens: Sequence[int]) -> Tensor:
        return self._network.run(program, None, self._network.batch([Segment([0], 0, tokens)]))

    def _block(self, pages: Sequence[int], position: int, token: int) -> Segment:
        """Its keys lie where those of the text will, and are overwritten by them."""
        return Segment(pages, position, [token] + [self.kind.shape.mask_token] * (self.kind.shape.size - 1))

    def _run(self, segments: Sequence[Segment], state: State) -> Tensor:
        network, shape = self._network, self.kind.shape
        causal = network.batch(segments)
        whole = causal.replace(prefixes=causal.prefixes[shape.size - 1 :: shape.size].repeat_interleave(shape.size))
        x, first = network.run("embed", None, causal), 0
        for is_causal, layers in groupby(shape.causal):
            end = first + len(list(layers))
            x, first = network.run_layers(x, causal if is_causal else whole, state, range(first, end)), end
        return self._head(x.unflatten(0, (-1, shape.size))[:, shape.first_row :].flatten(0, 1))

    def _end_step(self, sequence: SequenceState) -> None:
        self._blocks.pop(sequence, None)

    def _timed_pass(self, rows: int) -> Tensor:
        blocks = self._run([self._block(range(TIMED_PAGES), 0, 0)] * rows, self._network.scratch)
        return self._node_logits(blocks[:rows], [0] * rows)


class BlockLayout(Published):
    """A published drafter that guesses a block at a time."""

    drafter: ClassVar[type[BlockwiseDrafter]] = BlockwiseDrafter
    shape: Shape
