"""A trimmed vocabulary: a drafter scores only the likeliest tokens, since a whole output layer costs it too much."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from forerun.ops.types import Storage
from forerun.runtime.model import Model

_LEAST_TOKENS = 12288
_SHARE = 8  # a large vocabulary is cut to an eighth, since its tokens are spread over more languages
_ROWS_AT_ONCE = 1024  # of the output layer, as it is copied: bounds the peak of memory


def shortlist_size(vocab_size: int) -> int:
    return min(vocab_size, max(_LEAST_TOKENS, vocab_size // _SHARE))


class Shortlist:
    """A copy of some tokens' rows of a model's output layer."""

    def __init__(
        self, model: Model, tokens: Tensor, storage: Storage, pause: Callable[[], None] = lambda: None
    ) -> None:
        """`pause` is called between the steps of copying."""
        self._model = model
        self._tokens = tokens.to(model.ops.device, torch.int64, copy=True)
        rows = torch.empty(len(tokens), model.spec.hidden_size, dtype=torch.float16)
        for part, listed in zip(rows.split(_ROWS_AT_ONCE), self._tokens.split(_ROWS_AT_ONCE), strict=True):
            part.copy_(model.rows(model.output, listed))
            pause()
        self._matrix = model.ops.pack([rows], storage)

    def logits(self, features: Tensor) -> Tensor:
        """Over the whole vocabulary, from what the output layer would be given."""
        model = self._model
        listed = capped(model.ops.linear(features, self._matrix), model.logit_cap)
        return widened(listed, self._tokens, model.spec.vocab_size)


def widened(logits: Tensor, tokens: Tensor, vocab_size: int) -> Tensor:
    """`logits` has a column for each of `tokens`. All other tokens get -inf."""
    return logits.new_full((len(logits), vocab_size), -math.inf).index_copy_(1, tokens, logits)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """What a target with this `logit_cap` makes of the products of a feature with its output layer."""
    return logits if cap is None else cap * torch.tanh(logits / cap)
