"""A head while it learns: where it starts, and its loss."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.drafters.head.continuations import KINDS
from forerun.drafters.head.folder import VOCABULARY, Head
from forerun.drafters.head.network import HeadSpec
from forerun.training.frozen_target import FrozenTarget, Pause
from forerun.training.token_table import TokenTable
from forerun.training.torch_head import IMPOSSIBLE, TorchHead

_TEMPERATURE = 0.7  # sharpens both distributions: only the likeliest tokens are ever guessed
_LIKELIEST = 12  # of the alternatives that an example keeps, how many the loss uses
_NEGATIVES = 1500  # about how many other tokens stand in for the rest of the vocabulary in a step
_FEATURE_WEIGHT = 1.0
_DROPOUT = 0.1
_SAMPLE = 2048  # rows that the inputs' means and spreads are taken from
_FIXED = (".mean", ".scale", ".spread")
_CONTINUATION_GAINS = (0.0, 0.0, 0.3, 0.5, 0.7, 0.8, 1.0, 1.0)
_BONUSES = (0.0, 0.7, 1.8, 2.8, 3.5, 4.2, 4.9, 5.6)


class TrainableHead(TorchHead):
    def __init__(
        self, start: Head | HeadSpec, frozen: FrozenTarget, table: TokenTable, random: torch.Generator, pause: Pause
    ) -> None:
        """It goes on from a head, or is a new one of these sizes. `table` choose the trimmed vocabulary."""
        vocab_size = len(frozen.output)
        mass = torch.bincount(table.alternatives.flatten(), table.logprobs.float().exp().flatten(), vocab_size)
        # Tokenizers number their tokens from common to rare, which ranks those that the examples never met.
        prior = 1 / (torch.arange(vocab_size) + 500)
        if isinstance(start, Head):
            prior[start.tensors[VOCABULARY].long()] += prior[start.spec.vocabulary - 1]
        else:
            start = Head(start, _initial(start, frozen, table, random, pause))
        if table.exits is not None and not start.tensors["exit.scale"].any():  # the exit is new
            mean, spread = _moments(table.exits[_sample(table, random)].float())
            start = Head(start.spec, {**start.tensors, "exit.mean": mean, "exit.scale": 1 / spread})
        frequency = (mass.nan_to_num() / mass.nansum() + 0.1 * prior / prior.sum()).topk(start.spec.vocabulary)
        super().__init__(Head(start.spec, {**start.tensors, VOCABULARY: frequency.indices}), frozen, pause)
        self._inclusion = (_NEGATIVES * frequency.values**0.75 / (frequency.values**0.75).sum()).clamp(max=1)
        self._random = random
        self.learned = {name: x.requires_grad_() for name, x in self.tensors.items() if not name.endswith(_FIXED)}

    def loss(self, table: TokenTable, rows: Tensor, depths: Tensor) -> Tensor:
        """Cross-entropy with the target's likeliest tokens, plus the error in its feature.

        The output layer would cost more than the head, so a weighted random sample of it estimates the softmax's sum.
        """
        prediction = self._predict(self._nodes(table, rows, depths))
        standing = table.standing(rows, len(self._frozen.output))
        likeliest, continuations = table.alternatives[rows, :_LIKELIEST].long(), table.continuations[rows]
        own = torch.cat([likeliest, continuations], dim=1)
        repeated = (continuations[:, :, None] == likeliest[:, None]).any(2) | (table.kinds[rows] == 0)
        repeated = functional.pad(repeated, (likeliest.shape[1], 0)).to(self._device)
        own_logits = self._own_logits(prediction, own, standing).masked_fill(repeated, IMPOSSIBLE)

        drawn = torch.rand(len(self._inclusion), generator=self._random) < self._inclusion
        negatives = self._vocabulary[drawn]
        with _mixed_precision():
            negative_logits = self._shared_logits(prediction, negatives, standing.scatter_(1, own, KINDS))
        weights = -self._inclusion[drawn].log().to(self._device)
        scores = torch.cat([own_logits / _TEMPERATURE, negative_logits / _TEMPERATURE + weights], dim=1).log_softmax(1)
        wanted = (table.logprobs[rows, :_LIKELIEST].to(scores) / _TEMPERATURE).softmax(1)

        feature = self._frozen.feature(table.hidden(rows)[:, -1])
        error = (prediction.feature - feature) / self.tensors["feature.spread"]
        return -(wanted * scores[:, : wanted.shape[1]]).sum(1).mean() + _FEATURE_WEIGHT * error.square().mean()

    def _multiply(self, name: str, x: Tensor, weights: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # it is being judged
            return super()._multiply(name, x, weights)
        self._pause()
        with _mixed_precision():
            y = functional.linear(x, weights)
        pause = self._pause
        y.register_hook(lambda _: pause())  # the way back takes twice as long
        if name.startswith("down"):
            y = y * (torch.rand(y.shape, generator=self._random) > _DROPOUT).to(y) / (1 - _DROPOUT)
        return y


def _mixed_precision() -> torch.autocast:
    """A CPU with bfloat16 instructions fits a third faster in them. Others would only emulate them."""
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # older PyTorch does not say
    return torch.autocast("cpu", torch.bfloat16, enabled=bool(features.get("avx512_bf16")))


def _initial(
    spec: HeadSpec, frozen: FrozenTarget, table: TokenTable, random: torch.Generator, pause: Pause
) -> dict[str, Tensor]:
    """A head that predicts the mean feature, and so the commonest tokens, and trusts continuations by their length."""
    tensors = {name: torch.zeros(shape) for name, shape in (spec.matrices | spec.vectors).items()}
    for name, (_, inputs) in spec.matrices.items():
        pause()
        if name != "out":
            tensors[name].normal_(0, (0.4 if name == "hidden" else 0.6) * inputs**-0.5, generator=random)
    tensors["lag.gain"] += 1
    tensors["echo.gain"] = torch.tensor(_CONTINUATION_GAINS)
    tensors["out.bias"][-KINDS:] = torch.tensor(_BONUSES)
    rows = _sample(table, random)
    hidden = table.hidden(rows)
    for name, x in (("hidden", hidden), ("token", frozen.embeddings[table.tokens[rows]])):
        pause()
        tensors[f"{name}.mean"], spread = _moments(x.float())
        tensors[f"{name}.scale"] = 1 / spread
    pause()
    tensors["feature.mean"], tensors["feature.spread"] = _moments(frozen.feature(hidden[:, -1]))
    return tensors


def _sample(table: TokenTable, random: torch.Generator) -> Tensor:
    return table.usable[torch.randperm(len(table.usable), generator=random)[:_SAMPLE]]


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Over the rows. An input that hardly varied in training must not be blown up when it does."""
    spread = x.std(0, correction=0)
    return x.mean(0), spread.maximum(0.1 * spread.mean(-1, keepdim=True)).clamp(min=1e-6)
