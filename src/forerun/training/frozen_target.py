"""The parts of the target that a head in training uses, and never changes: its tables and its last norm."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.drafters.head.model import head_spec
from forerun.ops.types import Linear
from forerun.runtime.model import Model
from forerun.runtime.spec import ModelSpec
from forerun.training.pausing import NO_PAUSE, Pauser

_FETCHED_ROWS = 512  # unpacked between two pauses


def kept_rows(target: ModelSpec) -> int:
    """How many rows of a table are kept unpacked: those of a head's vocabulary, and as many others."""
    return min(target.vocab_size, 2 * head_spec(target).vocabulary)


class TableRows:
    """A table's rows by token. Those that were asked for stay unpacked, until there are too many."""

    def __init__(self, target: Model, table: Linear, pause: Pauser) -> None:
        self._target, self._table, self._pause = target, table, pause
        self._places = torch.full((target.spec.vocab_size,), -1)
        self._rows = torch.empty(kept_rows(target.spec), table.inputs, dtype=torch.float16, device=target.ops.device)
        self._used = 0

    def __getitem__(self, tokens: Tensor) -> Tensor:
        missing = tokens[self._places[tokens] < 0].unique()
        if self._used + len(missing) > len(self._rows):
            self._places.fill_(-1)
            self._used, missing = 0, tokens.unique()
        for piece in missing.split(_FETCHED_ROWS) if len(missing) else ():
            self._pause()
            first, self._used = self._used, self._used + len(piece)
            self._rows[first : self._used] = self._target.rows(self._table, piece.to(self._rows.device))
            self._places[piece] = torch.arange(first, self._used)
        return functional.embedding(self._places[tokens].to(self._rows.device), self._rows)  # quicker than indexing


class FrozenTarget:
    def __init__(self, model: Model, pause: Pauser = NO_PAUSE) -> None:
        self.model = model
        self.embeddings = TableRows(model, model.embeddings, pause)
        self.output = self.embeddings if model.output is model.embeddings else TableRows(model, model.output, pause)
        self._norm = model.output_norm

    def feature(self, last_hidden: Tensor) -> Tensor:
        """What the output layer is given for a last hidden state that has a mean square of 1."""
        (weight, bias), x = self._norm, last_hidden.to(self.model.ops.device, torch.float32)
        return x * weight if bias is None else functional.layer_norm(x, x.shape[1:], weight, bias)
