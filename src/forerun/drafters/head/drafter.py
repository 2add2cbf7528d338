"""Guesses with a head."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from forerun.drafters.head.continuations import PADDING, WINDOW
from forerun.drafters.head.early_exit import EarlyExit
from forerun.drafters.head.folder import Head
from forerun.drafters.head.model import HeadModel
from forerun.drafters.top_k import TopK
from forerun.ops.types import RowSamplingParams
from forerun.runtime.cost import PassCost
from forerun.runtime.runner import Runner, Start
from forerun.runtime.timing import time_passes
from forerun.speculation.candidates import NO_CANDIDATES, Candidates, Tips
from forerun.speculation.draft import Draft
from forerun.speculation.drafter import Drafter
from forerun.speculation.observer import Observation, Observer
from forerun.speculation.sequence import SequenceState

_MEASURED_ROWS = (1, 2, 4, 8, 16)


class HeadDrafter(Drafter, Observer):
    """A node's guesses depend only on the text and on the target's hidden states in the row that wrote the last token,
    so there is nothing to catch up on after a long prompt, a hit in the prefix cache or a preemption.
    """

    name = "head"

    def __init__(self, model: HeadModel, target: Runner, top_k: TopK, max_length: int, trained: bool = True) -> None:
        """It stops guessing once a sequence holds `max_length` tokens. A head that is not `trained` is only timed."""
        self.spec, self.taps = model.spec, model.spec.taps
        self.early_exit = EarlyExit(target, model.spec.exit_layer) if model.spec.exit_layer else None
        self._model = model
        self._trained = trained
        self._top_k = top_k
        self._max_length = max_length
        self._hidden: dict[SequenceState, Tensor] = {}
        self.cost = level_cost(model, self.early_exit)

    def use(self, head: Head, pause: Callable[[], None]) -> None:
        """Guess with another head of the same sizes, once it is packed. Steps may run inside `pause`."""
        self._model = HeadModel(head, self._model.target, self._model.storage, pause)
        self._trained = True

    def first_wanted(self, sequence: SequenceState) -> int | None:
        return len(sequence.tokens) - 1 if sequence.admission.params.speculate else None

    def observe(self, sequence: SequenceState, seen: Observation) -> None:
        self._hidden[sequence] = seen.hidden[-1]

    def release(self, sequence: SequenceState) -> None:
        self._hidden.pop(sequence, None)

    def backlog(self, sequence: SequenceState, allowance: int) -> int | None:
        return 0 if self._trained and sequence in self._hidden and len(sequence.tokens) < self._max_length else None

    def grow(self, tips: Tips) -> Candidates:
        if not self.early_exit:
            return self._guess(tips, None)
        read = self.early_exit.read(tips)
        exits = [state for states in read.values() for state in states.values()]
        served = {sequence: list(states) for sequence, states in read.items() if states}
        return (self._guess(served, torch.stack(exits)) if exits else NO_CANDIDATES).for_tips(served, tips)

    def before_pass(self, drafts: Sequence[Draft]) -> Start | None:
        return self.early_exit.finish(drafts) if self.early_exit else None

    def _guess(self, tips: Tips, exits: Tensor | None) -> Candidates:
        hidden, texts = [], []
        for sequence, paths in tips.items():
            accepted = np.array(sequence.tokens[-WINDOW:], np.int64)
            hidden += [self._hidden[sequence]] * len(paths)
            texts += [np.concatenate([accepted, np.array(path, np.int64)]) for path in paths]
        depths = np.array([len(path) for paths in tips.values() for path in paths])
        padded = np.full((len(texts), max(map(len, texts))), PADDING)
        for row, text in zip(padded, texts, strict=True):
            row[-len(text) :] = text
        return self._top_k.candidates(self._model.logits(torch.stack(hidden), depths, padded, exits), tips)


def level_cost(model: HeadModel, early: EarlyExit | None) -> PassCost:
    """Times one call of the head, with the target's first layers if it reads them."""
    spec, ops = model.spec, model.target.ops

    def run(rows: int) -> None:
        hidden = torch.ones(rows, len(spec.taps), spec.hidden_size, device=ops.device)
        depths, texts = np.zeros(rows, np.int64), np.zeros((rows, 64), np.int64)
        exits = early.runner.run_first(early.runner.sample(rows), early.layers, scratch=True) if early else None
        ops.sample(model.logits(hidden, depths, texts, exits), [RowSamplingParams()] * rows)

    return PassCost(time_passes(ops, run, _MEASURED_ROWS))
