"""What all published drafters do alike: follow the text, rank their logits, and notice if they are never right."""

import logging
from abc import abstractmethod
from typing import ClassVar

from torch import Tensor

from forerun.drafters.published.base import Published
from forerun.drafters.published.network import Network
from forerun.drafters.published.text import TappedText
from forerun.drafters.shortlist import widened
from forerun.drafters.top_k import TopK
from forerun.ops.types import NO_TOKEN, RowSamplingParams
from forerun.runtime.cost import PassCost
from forerun.runtime.disk_cache import DiskCache
from forerun.runtime.timing import time_passes
from forerun.speculation.candidates import NO_CANDIDATES, Candidates, Tips
from forerun.speculation.drafter import Drafter
from forerun.speculation.observer import Observation, Observer
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Token

logger = logging.getLogger(__name__)

_TRIALS = 48  # first guesses before a drafter is judged
_HARDLY_EVER = 0.08  # share of right first guesses, below which it is taken to belong to another target
_HOT = 1.2  # temperature above which even the right drafter may miss that often


class TappedDrafter(Drafter, Observer):
    """Its kind records `features`, from the tapped states, and a `body` and a `head` that go on from there.

    In a text longer than its sliding window, the oldest key that it sees may differ from its training's by a position
    for each level of the tree, or by up to a block. That can cost a guess, and never changes the text.
    """

    shifted: ClassVar[bool]
    """Whether the states at a position go with the token after it."""
    timed_rows: ClassVar[tuple[int, ...]]

    def __init__(self, kind: Published, network: Network, top_k: TopK, max_length: int, sharing: bool) -> None:
        """It stops guessing at `max_length` tokens of a sequence. `sharing` says that the prefix cache is on."""
        self.kind, self.name, self.taps = kind, kind.name, kind.taps
        self._network = network
        self._top_k = top_k
        self._max_length = max_length
        self._text = TappedText(network, self.shifted, sharing)
        self._serves_all = sharing and self._text.has_keys
        self._vocabulary = None if kind.vocabulary is None else kind.vocabulary.to(network.ops.device)
        self._first_guesses: dict[SequenceState, Token] = {}
        self._trials = self._hits = 0
        self._warned = False
        self.cost = self._measure()

    def join(self, disk: DiskCache, weights: object) -> None:
        """Have its keys kept on disk with the target's pages. `weights` tells it from any other drafter."""
        self._text.join(disk, weights)

    def first_wanted(self, sequence: SequenceState) -> int | None:
        """A request that does not speculate may leave its pages to one that does."""
        if sequence.chunk.start >= self._max_length or not (sequence.admission.params.speculate or self._serves_all):
            return None
        return 0 if self._text.has_keys else len(sequence.tokens) - 1

    def observe(self, sequence: SequenceState, seen: Observation) -> None:
        self._end_step(sequence)
        self._text.add(sequence, seen.start, seen.hidden)
        if (guess := self._first_guesses.pop(sequence, None)) is not None:
            self._judge(sequence.tokens[seen.root + 1 :][:1] == [guess])

    def backlog(self, sequence: SequenceState, allowance: int) -> int | None:
        if sequence not in self._text or len(sequence.tokens) >= self._max_length:
            return None
        return self._text.waiting(sequence) - 1

    def grow(self, tips: Tips) -> Candidates:
        logits, answered = self.logits(tips)
        if logits is None:
            return NO_CANDIDATES.for_tips({}, tips)
        candidates = self._top_k.candidates(logits, answered)
        nodes = [(sequence, path) for sequence, paths in answered.items() for path in paths]
        for (sequence, path), best in zip(nodes, candidates.tokens[:, 0].tolist(), strict=True):
            if best != NO_TOKEN and not path and sequence.admission.params.temperature <= _HOT:
                self._first_guesses[sequence] = best
        return candidates.for_tips(answered, tips)

    @abstractmethod
    def logits(self, tips: Tips) -> tuple[Tensor | None, Tips]:
        """Over the target's vocabulary, for those of the tips that it has room for, and which those are."""

    def _judge(self, was_right: bool) -> None:
        """Sizes alone cannot tell that a drafter was trained for another model, but its first guesses can."""
        self._trials += 1
        self._hits += was_right
        if self._trials >= _TRIALS and self._hits < _HARDLY_EVER * self._trials and not self._warned:
            self._warned = True
            logger.warning(
                "The %s in %s was right in only %d of %d first guesses. It may belong to another model than %s.",
                *(self.kind.title, self.kind.source, self._hits, self._trials, self.kind.target.checkpoint.name),
            )

    def release(self, sequence: SequenceState) -> None:
        self._end_step(sequence)
        self._first_guesses.pop(sequence, None)
        self._text.release(sequence)

    @abstractmethod
    def _end_step(self, sequence: SequenceState) -> None:
        """Forget what was drafted for it."""

    @abstractmethod
    def _timed_pass(self, rows: int) -> Tensor:
        """The work of a call of `grow` with this many tips, on no sequence's state. Gives the head's logits."""

    def _widened(self, logits: Tensor) -> Tensor:
        if self._vocabulary is None:
            return logits
        return widened(logits, self._vocabulary, self.kind.target.spec.vocab_size)

    def _measure(self) -> PassCost:
        ops = self._network.ops

        def run(rows: int) -> None:
            ops.sample(self._widened(self._timed_pass(rows)[:rows]), [RowSamplingParams()] * rows)

        return PassCost(time_passes(ops, run, self.timed_rows))
