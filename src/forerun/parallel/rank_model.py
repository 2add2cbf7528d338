"""One rank's part of a model."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.base import Ops
from forerun.ops.parameters import Parameters
from forerun.ops.spans import Rank
from forerun.ops.types import Linear
from forerun.parallel.collectives import Group
from forerun.runtime.model import Model
from forerun.runtime.spec import ModelSpec


class RankModel(Model):
    """All ranks call each method together, with the same arguments. Only rank 0 gets rows of a table, and logits."""

    def __init__(self, spec: ModelSpec, ops: Ops, parameters: Parameters, group: Group) -> None:
        super().__init__(spec, ops, parameters, group.add_up)
        self._group = group
        self._vocabularies = [Rank(rank, group.size).share(spec.vocab_size).own[0] for rank in range(group.size)]

    def rows(self, table: Linear, tokens: Tensor) -> Tensor:
        own = self._vocabularies[self._group.rank]
        rows = self.ops.embed(table, (tokens - own.start).clamp(0, len(own) - 1))
        for part, span in zip(self._group.gather(rows), self._vocabularies, strict=False):
            rows = torch.where((tokens >= span.start).to(rows.device)[:, None], part, rows)
        return rows

    def logits(self, x: Tensor) -> Tensor:
        widths = [len(span) for span in self._vocabularies]
        own = super().logits(x)
        if missing := max(widths) - own.shape[1]:
            own = functional.pad(own, (0, missing))
        parts = [part[:, :width] for part, width in zip(self._group.gather(own), widths, strict=False)]
        return torch.cat(parts, dim=1) if parts else own
