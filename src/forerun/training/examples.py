"""Lessons as one table, with a row for each token that the target scored."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forerun.drafters.head.echoes import find_echoes
from forerun.training.corpus import Lesson

_HELD_OUT_EVERY = 20  # texts


class Examples:
    """On the host. `first` is the place of the first lesson in the whole corpus, which decides what is held out."""

    def __init__(self, lessons: Sequence[Lesson], first: int) -> None:
        self.hidden = torch.cat([lesson.hidden for lesson in lessons])
        self.alternatives = torch.cat([lesson.alternatives for lesson in lessons]).long()
        self.logprobs = torch.cat([lesson.logprobs for lesson in lessons])
        self.texts = []
        """For each row, its text up to and with its own token."""
        table = []
        for place, lesson in enumerate(lessons, first):
            tokens = np.array(lesson.tokens, np.int64)
            for earlier, end in enumerate(range(len(tokens) - len(lesson.hidden) + 1, len(tokens) + 1)):
                self.texts.append(tokens[:end])
                table.append((tokens[end - 1], earlier, place % _HELD_OUT_EVERY == 0, end > lesson.answer))
        self.tokens, self.earlier, held_out, answer = torch.from_numpy(np.array(table, np.int64)).T
        """`earlier` counts the rows of the same text before each."""
        self.echoes, self.kinds = torch.tensor([find_echoes(text) for text in self.texts]).unbind(1)
        usable = (self.earlier > 0) & self.hidden[:, -1].isfinite().all(1)
        self.training = (usable & (held_out == 0)).nonzero()[:, 0]
        self.held_out = (usable & (held_out == 1) & (answer == 1)).nonzero()[:, 0]

    def standing(self, rows: Tensor, vocab_size: int) -> Tensor:
        """[rows, vocabulary]: the kind of each token, by how it stands in each row's text."""
        seen = np.zeros((len(rows), vocab_size), np.uint8)
        for place, row in enumerate(rows.tolist()):
            seen[place, self.texts[row]] = 1
        return torch.from_numpy(seen).scatter_reduce_(1, self.echoes[rows], self.kinds[rows].byte(), "amax")
