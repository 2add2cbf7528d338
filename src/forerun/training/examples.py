"""Lessons as one table, with a row for each token that the target scored."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.drafters.head.echoes import find_echoes
from forerun.training.corpus import Lesson
from forerun.training.tables import Pause, never_pause


class Examples:
    """On the host. The hidden states, which are nearly all of its memory, stay in the lessons."""

    def __init__(self, lessons: Sequence[Lesson], pause: Pause = never_pause, exits: Tensor | None = None) -> None:
        """There is at least one lesson. `exits` are its rows' states at an early exit, for a head that has one."""
        self.exits = exits
        self.alternatives = torch.cat([lesson.alternatives for lesson in lessons])
        self.logprobs = torch.cat([lesson.logprobs for lesson in lessons])
        self._places: list[tuple[Tensor, int]] = []
        self._texts: list[tuple[NDArray[np.int64], int]] = []
        tables, echoes = [], []
        for lesson in lessons:
            first = len(self._places)
            tables.append(self._add(lesson))
            found = []
            for row in range(first, len(self._places)):
                if (row - first) % 256 == 0:
                    pause()
                found.append(find_echoes(self.text(row)))
            echoes.append(np.array(found, np.int64))
        self.tokens, self.previous, self.earlier, usable, answer = torch.from_numpy(np.concatenate(tables)).T
        """`previous` is the row of the token before each, and `earlier` counts those rows back to the first."""
        self.echoes, self.kinds = torch.from_numpy(np.concatenate(echoes)).unbind(1)
        if exits is not None:
            usable *= exits[:, 0].isfinite()
        self.usable = usable.nonzero()[:, 0]
        self.answers = (usable * answer).nonzero()[:, 0]
        """The usable rows that are like the target's own answers."""

    def hidden(self, rows: Tensor) -> Tensor:
        return torch.stack([hidden[row] for hidden, row in map(self._places.__getitem__, rows.tolist())])

    def text(self, row: int) -> NDArray[np.int64]:
        """Up to and with the row's own token."""
        return np.append(*self._texts[row])

    def standing(self, rows: Tensor, vocab_size: int) -> Tensor:
        """[rows, vocabulary]: the kind of each token, by how it stands in each row's text."""
        seen = np.zeros((len(rows), vocab_size), np.uint8)
        for place, row in enumerate(rows.tolist()):
            seen[place, self.text(row)] = 1
        return torch.from_numpy(seen).scatter_reduce_(1, self.echoes[rows], self.kinds[rows].byte(), "amax")

    def _add(self, lesson: Lesson) -> NDArray[np.int64]:
        first, tokens = len(self._places), np.array(lesson.tokens, np.int64)
        start = len(tokens) - lesson.text_rows
        steps = [*enumerate(lesson.tokens[start:], -1), *lesson.branches]
        finite = lesson.hidden[:, -1].isfinite().all(1).tolist()
        table = []
        for row, (parent, token) in enumerate(steps):
            self._places.append((lesson.hidden, row))
            self._texts.append((tokens[: start + parent + 1], token))
            is_answer = lesson.answer <= start + row < len(tokens)
            table.append((token, first + parent, parent + 1, parent >= 0 and finite[row], is_answer))
        return np.array(table, np.int64)
