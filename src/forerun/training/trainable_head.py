"""A head in training: its initial weights, its trimmed vocabulary and its loss."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.drafters.head.continuations import KINDS
from forerun.drafters.head.folder import VOCABULARY, Head
from forerun.drafters.head.network import HeadSpec
from forerun.training.frozen_target import FrozenTarget
from forerun.training.pausing import Pauser
from forerun.training.token_table import TokenTable
from forerun.training.torch_head import IMPOSSIBLE, TorchHead

_TEMPERATURE = 0.7  # sharpens both distributions: only the likeliest tokens are ever guessed
_LIKELIEST = 12  # of the alternatives that an example keeps, how many the loss uses
_NEGATIVES = 1500  # about how many other tokens stand in for the rest of the vocabulary in a step
_NEGATIVE_POWER = 0.75  # of a token's frequency, to which its chance of being drawn is proportional, as in word2vec
_PRIOR_WEIGHT = 0.1  # of a token's number, beside its frequency in the data, in choosing the trimmed vocabulary
_PRIOR_OFFSET = 500  # tokens that the prior counts as about equally common
_FEATURE_WEIGHT = 1.0
_DROPOUT = 0.1
_SAMPLE = 2048  # rows that the inputs' means and spreads are taken from
_COUNTED_ROWS = 16_384  # whose tokens are counted between two pauses
_FIXED = (".mean", ".scale", ".spread")  # statistics of the data, which no gradient changes
# Initial values for each kind of token: a longer match is trusted more.
_CONTINUATION_GAINS = (0.0, 0.0, 0.3, 0.5, 0.7, 0.8, 1.0, 1.0)
_BONUSES = (0.0, 0.7, 1.8, 2.8, 3.5, 4.2, 4.9, 5.6)


class TrainableHead(TorchHead):
    def __init__(
        self, start: Head | HeadSpec, frozen: FrozenTarget, table: TokenTable, random: torch.Generator, pause: Pauser
    ) -> None:
        """It goes on from a head, or is a new one of these sizes. `table` decides the trimmed vocabulary."""
        frequencies = _frequencies(table, frozen.model.spec.vocab_size, start, pause)
        if isinstance(start, HeadSpec):
            start = Head(start, _initial(start, frozen, table, random, pause))
        if table.exits is not None and not start.tensors["exit.scale"].any():  # the exit is new
            mean, spread = _moments(table.exits[_sample(table, random)], pause)
            start = Head(start.spec, {**start.tensors, "exit.mean": mean, "exit.scale": 1 / spread})
        kept = frequencies.topk(start.spec.vocabulary)
        super().__init__(Head(start.spec, {**start.tensors, VOCABULARY: kept.indices}), frozen, pause)
        weights = kept.values**_NEGATIVE_POWER
        self._draw_chances = (_NEGATIVES * weights / weights.sum()).clamp(max=1)
        self._random = random
        self.learned = {name: x.requires_grad_() for name, x in self.tensors.items() if not name.endswith(_FIXED)}

    def loss(self, table: TokenTable, rows: Tensor, depths: Tensor) -> Tensor:
        """Cross-entropy with the target's likeliest tokens, plus the squared error of the predicted feature.

        The whole output layer would cost more than the head, so this is a sampled softmax. A row's own tokens, which
        are the likeliest and its continuations, count exactly. Negatives that all rows share estimate the others' sum.
        """
        prediction = self._predict(self._nodes(table, rows, depths))
        standing = table.standing(rows, self._frozen.model.spec.vocab_size)
        likeliest, continuations = table.alternatives[rows, :_LIKELIEST].long(), table.continuations[rows]
        own = torch.cat([likeliest, continuations], dim=1)
        repeated = (continuations[:, :, None] == likeliest[:, None]).any(2) | (table.kinds[rows] == 0)
        repeated = functional.pad(repeated, (likeliest.shape[1], 0)).to(self._device)
        own_logits = self._own_logits(prediction, own, standing).masked_fill(repeated, IMPOSSIBLE)

        drawn = torch.rand(len(self._draw_chances), generator=self._random) < self._draw_chances
        negatives = self._shared_logits(prediction, self._vocabulary[drawn], standing.scatter_(1, own, KINDS))
        corrections = -self._draw_chances[drawn].log().to(self._device)
        scores = torch.cat([own_logits / _TEMPERATURE, negatives / _TEMPERATURE + corrections], dim=1).log_softmax(1)
        wanted = (table.logprobs[rows, :_LIKELIEST].to(scores) / _TEMPERATURE).softmax(1)

        feature = self._frozen.feature(table.hidden(rows)[:, -1])
        error = (prediction.feature - feature) / self.tensors["feature.spread"]
        return -(wanted * scores[:, : wanted.shape[1]]).sum(1).mean() + _FEATURE_WEIGHT * error.square().mean()

    def _multiply(self, name: str, x: Tensor, weights: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # the head is being scored
            return super()._multiply(name, x, weights)
        pause = self._pause
        pause()
        with self._frozen.model.ops.platform.autocast():
            y = functional.linear(x, weights)
        y.register_hook(lambda _: pause())  # in the backward pass, which takes twice as long
        if name.startswith("down"):
            y = y * ((torch.rand(y.shape, generator=self._random) > _DROPOUT).to(y) / (1 - _DROPOUT))
        return y


def _frequencies(table: TokenTable, vocab_size: int, start: Head | HeadSpec, pause: Pauser) -> Tensor:
    """How often the target would write each token, going by the table and a prior."""
    mass = torch.zeros(vocab_size)
    for tokens, logprobs in zip(*(x.split(_COUNTED_ROWS) for x in (table.alternatives, table.logprobs)), strict=True):
        pause()
        mass += torch.bincount(tokens.flatten(), logprobs.float().exp().nan_to_num().flatten(), vocab_size)
    # Tokenizers number their tokens from common to rare, which ranks those that the examples never met.
    prior = 1 / (torch.arange(vocab_size) + _PRIOR_OFFSET)
    if isinstance(start, Head):  # its own tokens go before any other that the table lacks
        prior[start.tensors[VOCABULARY].long()] += prior[start.spec.vocabulary - 1]
    return mass / mass.sum() + _PRIOR_WEIGHT * prior / prior.sum()


def _initial(
    spec: HeadSpec, frozen: FrozenTarget, table: TokenTable, random: torch.Generator, pause: Pauser
) -> dict[str, Tensor]:
    """A head that predicts the mean feature, and so the commonest tokens, and trusts continuations by their length."""
    tensors = {}
    for name, shape in (spec.matrices | spec.vectors).items():
        pause()
        tensors[name] = torch.zeros(shape)
        if name in spec.matrices and name != "out":
            tensors[name].normal_(0, (0.4 if name == "hidden" else 0.6) * shape[1] ** -0.5, generator=random)
    tensors["lag.gain"] += 1
    tensors["echo.gain"] = torch.tensor(_CONTINUATION_GAINS)
    tensors["out.bias"][-KINDS:] = torch.tensor(_BONUSES)
    rows = _sample(table, random)
    hidden = pause.during(lambda: table.hidden(rows))
    for name, x in (("hidden", hidden), ("token", frozen.embeddings[table.tokens[rows]])):
        tensors[f"{name}.mean"], spread = _moments(x, pause)
        tensors[f"{name}.scale"] = 1 / spread
    tensors["feature.mean"], tensors["feature.spread"] = _moments(frozen.feature(hidden[:, -1]), pause)
    return tensors


def _sample(table: TokenTable, random: torch.Generator) -> Tensor:
    return table.usable[torch.randperm(len(table.usable), generator=random)[:_SAMPLE]]


def _moments(x: Tensor, pause: Pauser) -> tuple[Tensor, Tensor]:
    """The mean and the spread over the rows. An input that hardly varied in training must not be blown up later."""
    x = x.cpu()
    spread, mean = pause.during(lambda: torch.std_mean(x.float(), 0, correction=0))
    return mean, spread.maximum(0.1 * spread.mean(-1, keepdim=True)).clamp(min=1e-6)
