"""A draft model's output layer, cut down to the commonest tokens and those of the text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from forerun.config.scope import PerScope, Scope
from forerun.drafters.shortlist import Shortlist, capped, shortlist_size
from forerun.runtime.model import Model
from forerun.speculation.tree import Token

_LEAST_SAVING = 0.15  # of the bytes that a pass reads; below this, the rare tokens that it cannot guess cost as much
_LEAST_SAVED_BYTES = 40e6  # reading these takes about as long as putting a trimmed layer's logits together
_MISSES_PER_SAVING = 0.2  # drafting is about a fifth of a step, and each token in a hundred that is missed costs 1%
_MISS_MEMORY = 0.98  # the share of misses is a mean over about fifty tokens
_OWN_TOKENS = 256  # of a text's latest that the shortlist lacks; each is a row that is multiplied unpacked
_EPS = 1e-6
_FADING = 0.8  # of the counts at each new choice, so that the shortlist follows a change of subject
_FIRST_COUNT, _RECOUNT = 1024, 32768  # tokens written, before the first new choice and at most between two
_COUNTED_SCOPES = 32  # each with 4 bytes for a token of the vocabulary
_SHORTLISTS = 4  # each a copy of an eighth to a quarter of the output layer


class _Shortlist(Shortlist):
    def __init__(self, model: Model, counts: NDArray[np.float32]) -> None:
        """Of the tokens with the highest counts, and of the lowest ids among equals."""
        tokens = np.sort(np.argsort(-counts, kind="stable")[: shortlist_size(len(counts))])
        super().__init__(model, torch.from_numpy(tokens), model.output.storage)
        self.holds = np.isin(np.arange(len(counts)), tokens)


class _Tally:
    """How many answers of one user have used each token, with older answers fading."""

    def __init__(self, vocab_size: int) -> None:
        self.counts = np.zeros(vocab_size, np.float32)
        self.written = 0
        self.next_choice = _FIRST_COUNT


@dataclass(eq=False)
class Usage:
    """Which tokens one text uses."""

    scope: Scope
    """Its user's part of the request's scope, since accepted guesses show which tokens a shortlist holds."""
    seen: dict[Token, None]
    """In the order in which they first came."""
    misses: float = 0.0
    """The recent share of its tokens that a trimmed layer could not have guessed."""
    shortlist: _Shortlist | None = None
    own: tuple[Tensor, Tensor] | None = None
    """Its latest tokens that this shortlist lacks, and their rows."""


def saving(model: Model) -> float:
    """The share of a pass's bytes that trimming spares."""
    tokens = model.spec.vocab_size
    return model.output.nbytes * (1 - shortlist_size(tokens) / tokens) / model.pass_bytes


def worth_trimming(model: Model) -> bool:
    """On a GPU, the further launches would cost more than they save."""
    least = max(_LEAST_SAVING, _LEAST_SAVED_BYTES / model.pass_bytes)
    return model.spec.last_norm is not None and not model.ops.platform.queues_work and saving(model) >= least


class TrimmedOutput:
    """It starts with the lowest ids. If it `learns`, each user goes over to the tokens that their answers use most."""

    def __init__(self, model: Model, learns: bool) -> None:
        self._model = model
        self._norm = model.output_norm
        self._learns = learns
        self._most_misses = _MISSES_PER_SAVING * saving(model)
        self._tallies = PerScope(partial(_Tally, model.spec.vocab_size), _COUNTED_SCOPES)
        self._chosen: LRUCache[Scope, _Shortlist] = LRUCache(_SHORTLISTS)
        self._first = _Shortlist(self._model, np.zeros(model.spec.vocab_size, np.float32))

    def begin(self, text: Sequence[Token], scope: Scope) -> Usage:
        return Usage(replace(scope, salt=scope.salt + (scope.user or b"")), dict.fromkeys(text))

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
        if self._learns and usage.scope.user is not None:
            self._learn(usage.scope, new, len(tokens))

    def suits(self, usage: Usage) -> bool:
        """If not, as for another language at first, the whole layer is the better buy."""
        return usage.misses <= self._most_misses

    def logits(self, hidden: Tensor, usages: Sequence[tuple[Usage, int]]) -> Tensor:
        """From the states after the last layer: so many rows for each text. Other tokens get -inf."""
        model, norm = self._model, self._norm
        if norm.bias is None:
            features = functional.rms_norm(hidden, hidden.shape[1:], norm.weight, _EPS)
        else:
            features = functional.layer_norm(hidden, hidden.shape[1:], norm.weight, norm.bias)
        runs = groupby(usages, key=lambda each: self._shortlist(each[0]))
        sizes = [(shortlist, sum(count for _, count in run)) for shortlist, run in runs]
        pieces = features.split([size for _, size in sizes])
        parts = [shortlist.logits(x) for (shortlist, size), x in zip(sizes, pieces, strict=True) if size]
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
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
            self._chosen[scope] = _Shortlist(self._model, tally.counts)
            tally.counts *= _FADING

    def _own(self, usage: Usage) -> tuple[Tensor, Tensor]:
        shortlist = self._shortlist(usage)
        if usage.own is None or usage.shortlist is not shortlist:
            seen = np.fromiter(usage.seen, np.int64)
            tokens = torch.from_numpy(seen[~shortlist.holds[seen]][-_OWN_TOKENS:])
            usage.shortlist, usage.own = shortlist, (tokens, self._model.rows(self._model.output, tokens))
        return usage.own
