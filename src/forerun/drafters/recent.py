"""Guesses that a token is followed by what the target has lately found likeliest after it (arXiv 2408.08696)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np

from forerun.config.scope import PerScope
from forerun.drafters.spec import DrafterSpec, Host, NoDrafter, Setup
from forerun.ops import Ops
from forerun.ops.types import NO_TOKEN, RowSamplingParams
from forerun.speculation.candidates import Candidate, Candidates, Tips
from forerun.speculation.drafter import Drafter
from forerun.speculation.observer import Observation, Observer
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Token

KEPT = 8
"""Followers of each token."""
_FADING = 0.9  # of a token's record each time that it occurs, so about its last ten rows count
_DOUBT = 1.5  # as if that many more rows had favoured other tokens
_SCOPES = 16  # each with up to 68 bytes for a token of the vocabulary


class RecentSpec(DrafterSpec):
    title = "recent tokens"

    @classmethod
    def find(cls, setup: Setup) -> Self:
        """It is a kind of lookup, whose table requests share as they do the prefix cache."""
        settings = setup.config.speculation
        if not (settings.lookup and setup.config.enable_prefix_caching) or settings.shape:
            raise NoDrafter
        if setup.ops.platform.queues_work:  # filling the table would wait for the device in every step
            raise NoDrafter
        return cls(setup)

    def load(self, host: Host) -> Drafter:
        model = host.runner.model
        return RecentDrafter(model.ops, model.spec.vocab_size, self.width)


class RecentDrafter(Drafter, Observer):
    """The requests of one scope share a table."""

    name = "recent"
    wants_logits = wants_rejected = True

    def __init__(self, ops: Ops, vocab_size: int, width: int) -> None:
        self._ops = ops
        self._width = width
        self._tables = PerScope(partial(FollowerTable, vocab_size), _SCOPES)

    def first_wanted(self, sequence: SequenceState) -> int | None:
        return len(sequence.tokens) - 1 if sequence.written and sequence.admission.params.speculate else None

    def observe(self, sequence: SequenceState, seen: Observation) -> None:
        assert seen.logits is not None
        table = self._tables[sequence.admission.scope]
        tokens = [*sequence.tokens[seen.start : seen.start + seen.text_rows], *(path[-1] for path in seen.rejected)]
        followers, logits = self._ops.sample(seen.logits, [RowSamplingParams()] * len(tokens), KEPT)
        for token, *row in zip(tokens, followers.tolist(), logits.tolist(), strict=True):
            if best := [each for each in zip(*row, strict=True) if each[0] != NO_TOKEN]:
                table.note(token, best)

    def grow(self, tips: Tips) -> Candidates:
        grown = []
        for sequence, paths in tips.items():
            table = self._tables[sequence.admission.scope]
            grown += [table.candidates(path[-1] if path else sequence.tokens[-1], self._width) for path in paths]
        return Candidates.from_rows(grown)

    def reset_prefix_cache(self) -> None:
        self._tables.clear()


class FollowerTable:
    """A row for each token of the vocabulary. It keeps no longer run of any text."""

    def __init__(self, vocab_size: int) -> None:
        self._followers = np.zeros((vocab_size, KEPT), np.int32)
        self._weights = np.zeros((vocab_size, KEPT), np.float32)
        """Each follower's chances in the rows of that token, summed as they fade. The highest is first."""
        self._rows = np.zeros(vocab_size, np.float32)
        """Those rows, counted in the same way."""

    def note(self, token: Token, best: Sequence[tuple[Token, float]]) -> None:
        """After `token`, the target gave these tokens the highest logits, in this order."""
        known = zip(self._followers[token].tolist(), self._weights[token].tolist(), strict=True)
        weights = {follower: _FADING * weight for follower, weight in known if weight}
        odds = [math.exp(logit - best[0][1]) for _, logit in best]
        total = sum(odds)
        for (follower, _), each in zip(best, odds, strict=True):
            weights[follower] = weights.get(follower, 0.0) + each / total
        kept = sorted(weights, key=weights.__getitem__, reverse=True)[:KEPT]
        self._followers[token, : len(kept)] = kept
        self._weights[token, : len(kept)] = [weights[follower] for follower in kept]
        self._rows[token] = _FADING * self._rows[token] + 1

    def candidates(self, token: Token, width: int) -> list[Candidate]:
        total = float(self._rows[token]) + _DOUBT
        known = zip(self._followers[token, :width].tolist(), self._weights[token, :width].tolist(), strict=True)
        return [Candidate(follower, weight / total, rank) for rank, (follower, weight) in enumerate(known) if weight]
