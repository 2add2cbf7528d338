"""What a head in training needs of the target's weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from forerun.drafters.head.model import head_spec
from forerun.ops.types import Linear
from forerun.runtime.model import Model, OutputNorm
from forerun.runtime.spec import ModelSpec

Pause = Callable[[], None]
"""Called often. It returns when the machine is free."""

_FETCHED_ROWS = 1024


def never_pause() -> None:
    pass


def kept_rows(target: ModelSpec) -> int:
    """How many rows of a table are kept unpacked: those of a head's vocabulary, and as many others."""
    return min(target.vocab_size, 2 * head_spec(target).vocabulary)


class TableRows:
    """A table's rows by token. Those that were asked for stay unpacked, until there are too many."""

    def __init__(self, target: Model, table: Linear, pause: Pause) -> None:
        self.device = target.ops.device
        self._target, self._table, self._pause = target, table, pause
        self._places = torch.full((target.spec.vocab_size,), -1)
        self._rows = torch.empty(kept_rows(target.spec), table.inputs, dtype=torch.float16, device=self.device)
        self._used = 0

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, tokens: Tensor) -> Tensor:
        missing = tokens[self._places[tokens] < 0].unique()
        if self._used + len(missing) > len(self._rows):
            self._places.fill_(-1)
            self._used, missing = 0, tokens.unique()
        for piece in missing.split(_FETCHED_ROWS) if len(missing) else ():
            self._pause()
            first, self._used = self._used, self._used + len(piece)
            self._rows[first : self._used] = self._target.rows(self._table, piece.to(self.device))
            self._places[piece] = torch.arange(first, self._used)
        return self._rows[self._places[tokens]]


@dataclass(frozen=True)
class FrozenTarget:
    embeddings: TableRows
    output: TableRows
    norm: OutputNorm
    logit_cap: float | None
    target: Model

    @classmethod
    def of(cls, target: Model, pause: Pause = never_pause) -> "FrozenTarget":
        embeddings = TableRows(target, target.embeddings, pause)
        output = embeddings if target.output is target.embeddings else TableRows(target, target.output, pause)
        return cls(embeddings, output, target.output_norm, target.logit_cap, target)

    def feature(self, last_hidden: Tensor) -> Tensor:
        """What the output layer is given."""
        norm, x = self.norm, last_hidden.to(self.output.device, torch.float32)
        return x * norm.weight if norm.bias is None else functional.layer_norm(x, x.shape[1:], norm.weight, norm.bias)
