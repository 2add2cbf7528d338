"""Examples as one table, with a row for each token that the target scored."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.drafters.head.continuations import PADDING, Texts, find_continuations, without_padding
from forerun.training.dataset import Example
from forerun.training.pausing import NO_PAUSE, Pauser

_SEARCHED_ROWS = 64  # between two pauses: a few milliseconds, even in a text that repeats one token


class TokenTable:
    """Columns on the host, indexed by row. The hidden states, which are nearly all its memory, stay in the examples."""

    def __init__(self, examples: Sequence[Example], pause: Pauser = NO_PAUSE, exits: Tensor | None = None) -> None:
        """There is at least one example. `exits` are the rows' states at an early exit, for a head that has one."""
        self.exits = exits
        self.alternatives = torch.cat([example.alternatives for example in examples])
        self.logprobs = torch.cat([example.logprobs for example in examples])
        self._hidden = [example.hidden for example in examples]
        self._first_rows = np.cumsum([0, *map(len, self._hidden)])
        parts, texts, start = [], [], 0
        for example, first_row in zip(examples, self._first_rows.tolist(), strict=False):
            pause()
            parts.append(_rows_of(example, first_row, start))
            texts.append(np.array(example.tokens, np.int64))
            start += len(example.tokens)
        self._texts, columns = np.concatenate(texts), np.concatenate(parts)
        self._spans = columns[:, :3]
        self.tokens, self.previous, self.earlier, usable, answer = torch.from_numpy(columns[:, 2:]).T
        """`previous` is the row of the token before each, and `earlier` counts the rows that precede it in its text."""
        found = []
        for start in range(0, len(columns), _SEARCHED_ROWS):
            pause()
            found.append(find_continuations(self.texts(torch.arange(start, min(start + _SEARCHED_ROWS, len(columns))))))
        self.continuations, self.kinds = torch.from_numpy(np.concatenate(found, axis=1))
        if exits is not None:
            usable *= exits[:, 0].isfinite()
        self.usable = usable.nonzero()[:, 0]
        """The rows that can be trained on: those with finite states and an earlier row to guess from."""
        self.answers = (usable * answer).nonzero()[:, 0]
        """The usable rows that are like the target's own answers."""

    def hidden(self, rows: Tensor) -> Tensor:
        owners = np.searchsorted(self._first_rows, rows.numpy(), "right") - 1
        places = zip(owners.tolist(), (rows.numpy() - self._first_rows[owners]).tolist(), strict=True)
        return torch.stack([self._hidden[owner][row] for owner, row in places])

    def texts(self, rows: Tensor) -> Texts:
        """Each row's text, up to and including its own token, padded on the left."""
        starts, ends, tokens = self._spans[rows.numpy()].T
        places = ends[:, None] + np.arange(-(ends - starts).max(), 0)
        before = np.where(places < starts[:, None], PADDING, self._texts.take(places, mode="clip"))
        return np.column_stack([before, tokens])

    def standing(self, rows: Tensor, vocab_size: int) -> Tensor:
        """[rows, vocabulary]: for each token, 0 if a row's text lacks it, 1 if not, or its kind as a continuation."""
        kinds = torch.from_numpy(np.zeros((len(rows), vocab_size), np.uint8))
        kinds.scatter_(1, torch.from_numpy(without_padding(self.texts(rows))), 1)
        return kinds.scatter_reduce_(1, self.continuations[rows], self.kinds[rows].byte(), "amax")


def _rows_of(example: Example, first_row: int, text_start: int) -> NDArray[np.int64]:
    """Columns: the span of the text before the row, its token, `previous`, `earlier`, is usable, is an answer."""
    skipped = len(example.tokens) - example.text_rows
    parents, tokens = np.array([*enumerate(example.tokens[skipped:], -1), *example.branches], np.int64).T
    positions = skipped + np.arange(len(tokens))
    usable = (parents >= 0) & example.hidden[:, -1].isfinite().all(1).numpy()
    is_answer = (example.answer <= positions) & (positions < len(example.tokens))
    starts, ends = np.full(len(tokens), text_start), text_start + skipped + parents + 1
    return np.column_stack([starts, ends, tokens, first_row + parents, parents + 1, usable, is_answer])
