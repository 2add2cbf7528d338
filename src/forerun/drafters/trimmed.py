"""A draft model's output layer, cut down to the commonest tokens and those of the text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from forerun.drafters.head.model import head_spec
from forerun.drafters.head.network import capped, unit_scale
from forerun.ops.types import Linear
from forerun.runtime.model import Model
from forerun.scope import PerScope, Scope
from forerun.speculation.tree import Token

_LEAST_SAVING = 0.15  # of the bytes that a pass reads; below this, the rare tokens that it cannot guess cost as much
_LEAST_SAVED_BYTES = 40e6  # reading these takes about as long as putting a trimmed layer's logits together
_MISSES_PER_SAVING = 0.2  # drafting is about a fifth of a step, and each token in a hundred that is missed costs 1%
_MISS_MEMORY = 0.98
_OWN_TOKENS = 256
_FIRST_COUNT, _RECOUNT = 1024, 32768  # tokens written, before the first new choice and at most between two
_COUNTED_SCOPES = 32  # each with 4 bytes for a token of the vocabulary
_SHORTLISTS = 4  # each a copy of an eighth to a quarter of the output layer


@dataclass(frozen=True, eq=False)
class _Shortlist:
    tokens: Tensor
    holds: NDArray[np.bool_]
    matrix: Linear


class _Tally:
    """How many answers of one scope have used each token, with older answers fading."""

    def __init__(self, vocab_size: int) -> None:
        self.counts = np.zeros(vocab_size, np.float32)
        self.written = 0
        self.next_choice = _FIRST_COUNT


@dataclass(eq=False)
class Usage:
    """Which tokens one text uses."""

    scope: Scope
    seen: dict[Token, None]
    """In the order in which they first came."""
    misses: float = 0.0
    """The recent share of its tokens that a trimmed layer could not have guessed."""
    shortlist: _Shortlist | None = None
    own: tuple[Tensor, Tensor] | None = None
    """Its latest tokens that this shortlist lacks, and their rows."""


def saving(model: Model) -> float:
    """The share of a pass's bytes that trimming spares."""
    return model.output.nbytes * (1 - head_spec(model.spec).vocabulary / model.spec.vocab_size) / model.pass_bytes


def worth_trimming(model: Model) -> bool:
    """On a GPU, the further launches would cost more than they save."""
    least = max(_LEAST_SAVING, _LEAST_SAVED_BYTES / model.pass_bytes)
    return not model.ops.platform.queues_work and saving(model) >= least


class TrimmedOutput:
    """It starts with the lowest ids. If it `learns`, each scope goes over to the tokens that its answers use most."""

    def __init__(self, model: Model, learns: bool) -> None:
        self._model = model
        self._norm = model.output_norm
        self._learns = learns
        self._most_misses = _MISSES_PER_SAVING * saving(model)
        self._tallies = PerScope(partial(_Tally, model.spec.vocab_size), _COUNTED_SCOPES)
        self._chosen: LRUCache[Scope, _Shortlist] = LRUCache(_SHORTLISTS)
        self._first = self._choose(np.zeros(model.spec.vocab_size, np.float32))

    def begin(self, text: Sequence[Token], scope: Scope) -> Usage:
        return Usage(scope, dict.fromkeys(text))

    def follow(self, usage: Usage, tokens: Sequence[Token]) -> None:
        """The target has written these."""
        holds, new = self._shortlist(usage).holds, []
        for token in tokens:
            missed = token not in usage.seen and not holds[token]
            usage.misses = _MISS_MEMORY * usage.misses + (1 - _MISS_MEMORY) * missed
            if missed:
                usage.own = None
            if token not in usage.seen:  # a text's repeats need no place in the shortlist
                new.append(token)
            usage.seen[token] = None
        if self._learns:
            self._learn(usage.scope, new, len(tokens))

    def suits(self, usage: Usage) -> bool:
        """If not, as for another language at first, the whole layer is the better buy."""
        return usage.misses <= self._most_misses

    def logits(self, hidden: Tensor, usages: Sequence[tuple[Usage, int]]) -> Tensor:
        """From the states after the last layer: so many rows for each text. Other tokens get -inf."""
        model, norm = self._model, self._norm
        if norm.bias is None:
            features = unit_scale(hidden) * norm.weight
        else:
            features = functional.layer_norm(hidden, hidden.shape[1:], norm.weight, norm.bias)
        logits = features.new_full((len(features), model.spec.vocab_size), -math.inf)
        end = 0
        for shortlist, run in groupby(usages, key=lambda each: self._shortlist(each[0])):
            start, end = end, end + sum(count for _, count in run)
            if end > start:
                listed = model.ops.linear(features[start:end], shortlist.matrix)
                logits[start:end].index_copy_(1, shortlist.tokens, capped(listed, model.logit_cap))
        counts = [count for _, count in usages]
        for (usage, _), x, out in zip(usages, features.split(counts), logits.split(counts), strict=True):
            tokens, rows = self._own(usage)
            out.index_copy_(1, tokens, capped(functional.linear(x, rows), model.logit_cap))
        return logits

    def forget(self) -> None:
        self._tallies.clear()
        self._chosen.clear()

    def _shortlist(self, usage: Usage) -> _Shortlist:
        return self._chosen.get(usage.scope, self._first)

    def _learn(self, scope: Scope, new: list[Token], written: int) -> None:
        tally = self._tallies[scope]
        for token in new:
            tally.counts[token] += 1
        tally.written += written
        if tally.written >= tally.next_choice:
            tally.next_choice += min(tally.written, _RECOUNT)
            self._chosen[scope] = self._choose(tally.counts)
            tally.counts *= 0.8

    def _own(self, usage: Usage) -> tuple[Tensor, Tensor]:
        shortlist = self._shortlist(usage)
        if usage.own is None or usage.shortlist is not shortlist:
            seen = np.fromiter(usage.seen, np.int64)
            tokens = torch.from_numpy(seen[~shortlist.holds[seen]][-_OWN_TOKENS:])
            usage.shortlist, usage.own = shortlist, (tokens, self._model.rows(self._model.output, tokens))
        return usage.own

    def _choose(self, counts: NDArray[np.float32]) -> _Shortlist:
        model, size = self._model, head_spec(self._model.spec).vocabulary
        tokens = torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[:size]))
        holds = np.zeros(len(counts), np.bool_)
        holds[tokens.numpy()] = True
        rows = torch.cat([model.rows(model.output, piece).half() for piece in tokens.split(1024)])
        return _Shortlist(tokens, holds, model.ops.pack([rows], model.output.storage))
