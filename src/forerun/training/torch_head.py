"""A head on PyTorch's tensors, and its score on held-out texts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun.drafters.head.folder import VOCABULARY, Head
from forerun.drafters.head.network import Network, Nodes, Prediction
from forerun.drafters.shortlist import capped
from forerun.training.differentiable import DifferentiableOps
from forerun.training.frozen_target import FrozenTarget
from forerun.training.pausing import NO_PAUSE, Pauser
from forerun.training.split import VALIDATION_TOKENS
from forerun.training.token_table import TokenTable

IMPOSSIBLE = -1e4
"""A logit. -inf would make NaN of the gradients."""

_ROWS_AT_ONCE = 256  # these two bound the memory of scoring, and the time between its pauses
_TOKENS_AT_ONCE = 1024
_GATHERED_ROWS = 64  # whose own tokens are multiplied between two pauses


class Acceptance(NamedTuple):
    """How often the head foresaw the target's likeliest token, in texts that it was not fitted to."""

    first: float
    """With its first guess."""
    within_three: float
    second_level: float
    """Its first guess, after a right one that the target has not read."""
    tokens: int

    @property
    def score(self) -> float:
        """One number by which to compare heads."""
        return (self.first + self.within_three + self.second_level) / 3

    def __str__(self) -> str:
        return (
            f"On {self.tokens:,} held-out tokens the first guess is right for {self.first:.1%}, one of three for "
            f"{self.within_three:.1%}, and the first at the next level for {self.second_level:.1%}."
        )


class TorchHead:
    def __init__(self, head: Head, frozen: FrozenTarget, pause: Pauser = NO_PAUSE) -> None:
        """It works on a copy of the head."""
        self.spec = head.spec
        self._frozen = frozen
        self._device = device = frozen.model.ops.device
        self._pause = pause
        self._vocabulary = head.tensors[VOCABULARY].long()
        self.tensors = {}
        for name in head.spec.matrices | head.spec.vectors:
            pause()
            self.tensors[name] = head.tensors[name].detach().to(device, torch.float32, copy=True)

    def head(self) -> Head:
        tensors = {name: tensor.detach().cpu() for name, tensor in self.tensors.items()}
        return Head(self.spec, tensors | {VOCABULARY: self._vocabulary.sort().values})

    @torch.no_grad()
    def acceptance(self, held_out: TokenTable) -> Acceptance:
        rows = held_out.answers[:VALIDATION_TOKENS]
        first, second = (
            torch.cat([self._ranks(held_out, part, depth, 3) for part in rows.split(_ROWS_AT_ONCE)]) for depth in (0, 1)
        )
        return Acceptance(_share(first == 0), _share(first < 3), _share(second == 0), len(rows))

    def _ranks(self, table: TokenTable, rows: Tensor, depth: int, count: int) -> Tensor:
        """For each row, where the target's likeliest token stands among the head's; `count` if not that high."""
        prediction = self._predict(self._nodes(table, rows, table.earlier[rows].sub(1).clamp(max=depth)))
        standing = table.standing(rows, self._frozen.model.spec.vocab_size)
        continuations = table.continuations[rows]
        skipped = (torch.isin(continuations, self._vocabulary) | (table.kinds[rows] == 0)).to(self._device)
        logits = [self._own_logits(prediction, continuations, standing).masked_fill(skipped, -math.inf)]
        tokens = [continuations]
        for piece in self._vocabulary.split(_TOKENS_AT_ONCE):
            best = self._shared_logits(prediction, piece, standing).topk(min(count, len(piece)))
            logits.append(best.values)
            tokens.append(piece[best.indices.cpu()])
        guesses = torch.cat(tokens, dim=1).gather(1, torch.cat(logits, dim=1).topk(count).indices.cpu())
        return (guesses != table.alternatives[rows, :1]).cumprod(1).sum(1)

    def _multiply(self, name: str, x: Tensor, weights: Tensor) -> Tensor:
        self._pause()
        return functional.linear(x, weights)

    def _nodes(self, table: TokenTable, rows: Tensor, depths: Tensor) -> Nodes:
        """The rows as nodes of a tree, each as if the target had not read its last `depth` tokens."""
        embeddings, device = self._frozen.embeddings, self._device
        return Nodes(
            table.hidden(table.previous[rows] - depths).to(device, torch.float32),
            depths.to(device),
            embeddings[table.tokens[rows]].float(),
            embeddings[table.continuations[rows, 0]].float(),
            table.kinds[rows, 0].to(device),
            None if table.exits is None else table.exits[rows].to(device, torch.float32),
        )

    def _predict(self, nodes: Nodes) -> Prediction:
        ops = DifferentiableOps(self._device, self._multiply)
        return Network(self.spec, self.tensors, ops, "float32").predict(nodes)

    def _own_logits(self, prediction: Prediction, tokens: Tensor, standing: Tensor) -> Tensor:
        """The logits of `tokens`, which are [rows, count], so that each row has tokens of its own."""
        products = []
        for own, feature in zip(tokens.split(_GATHERED_ROWS), prediction.feature.split(_GATHERED_ROWS), strict=True):
            self._pause()
            products.append((self._frozen.output[own].float() @ feature[:, :, None])[:, :, 0])
        logits = capped(torch.cat(products), self._frozen.model.logit_cap)
        return logits + prediction.bonuses.gather(1, standing.gather(1, tokens).to(self._device, torch.int64))

    def _shared_logits(self, prediction: Prediction, tokens: Tensor, standing: Tensor) -> Tensor:
        """The logits of the same `tokens` in every row. A token whose `standing` is KINDS gets IMPOSSIBLE added."""
        self._pause()
        bonuses = functional.pad(prediction.bonuses, (0, 1), value=IMPOSSIBLE)
        products = self._multiply("output", prediction.feature, self._frozen.output[tokens].float())
        logits = capped(products, self._frozen.model.logit_cap)
        return logits + bonuses.gather(1, standing.index_select(1, tokens).to(self._device, torch.int64))


def _share(hits: Tensor) -> float:
    return float(hits.float().mean())
