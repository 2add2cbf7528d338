"""A head while it learns: its parameters, its loss and its score."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from forerun.drafters.head.echoes import KINDS
from forerun.drafters.head.folder import VOCABULARY, Head
from forerun.drafters.head.network import Clues, HeadSpec, Prediction, capped, predict
from forerun.ops.types import Linear
from forerun.runtime.model import Model, OutputNorm
from forerun.training.examples import Examples

_TEMPERATURE = 0.7  # sharpens both distributions: only the likeliest tokens are ever guessed
_LIKELIEST = 12  # of the alternatives that a lesson keeps, how many the loss uses
_RIVALS = 1500  # about how many other tokens stand in for the rest of the vocabulary in a step
_FEATURE_WEIGHT = 1.0
_DROPOUT = 0.1
_SAMPLE = 4096  # rows that the inputs' means and spreads are taken from
_FIXED = (".mean", ".scale", ".spread")
_ECHO_GAINS = (0.0, 0.0, 0.3, 0.5, 0.7, 0.8, 1.0, 1.0)
_BONUSES = (0.0, 0.7, 1.8, 2.8, 3.5, 4.2, 4.9, 5.6)
_IMPOSSIBLE = -1e4  # -inf would make NaN of the gradients


@dataclass(frozen=True)
class Tables:
    """All that training needs of the target's weights, so that the rest can be freed."""

    embeddings: Tensor
    output: Tensor
    norm: OutputNorm
    logit_cap: float | None

    @classmethod
    def of(cls, target: Model) -> "Tables":
        def dense(table: Linear) -> Tensor:
            pieces = torch.arange(target.spec.vocab_size, device=target.ops.device).split(1024)
            return torch.cat([target.rows(table, tokens).half() for tokens in pieces])

        embeddings = dense(target.embeddings)
        output = embeddings if target.output is target.embeddings else dense(target.output)
        return cls(embeddings, output, target.output_norm, target.logit_cap)

    def feature(self, last_hidden: Tensor) -> Tensor:
        """What the output layer is given."""
        norm, x = self.norm, last_hidden.to(self.output.device, torch.float32)
        return x * norm.weight if norm.bias is None else functional.layer_norm(x, x.shape[1:], norm.weight, norm.bias)


class Student:
    def __init__(self, spec: HeadSpec, tables: Tables, examples: Examples, random: torch.Generator) -> None:
        """`examples` set the scale of the inputs and choose the trimmed vocabulary."""
        self.spec = spec
        self._tables = tables
        self._device = tables.output.device
        self._random = random
        self.tensors = {name: tensor.to(self._device) for name, tensor in self._initial(examples).items()}
        self.learned = {name: x.requires_grad_() for name, x in self.tensors.items() if not name.endswith(_FIXED)}

        vocab_size = len(tables.output)
        mass = torch.bincount(examples.alternatives.flatten(), examples.logprobs.float().exp().flatten(), vocab_size)
        # Tokenizers number their tokens from common to rare, which ranks those that the lessons never met.
        prior = 1 / (torch.arange(vocab_size) + 500)
        frequency = (mass.nan_to_num() / mass.nansum() + 0.1 * prior / prior.sum()).topk(spec.vocabulary)
        self._vocabulary = frequency.indices
        self._inclusion = (_RIVALS * frequency.values**0.75 / (frequency.values**0.75).sum()).clamp(max=1)

    def head(self) -> Head:
        return Head(self.spec, self.tensors | {VOCABULARY: self._vocabulary.sort().values})

    def loss(self, examples: Examples, rows: Tensor, lags: Tensor) -> Tensor:
        """Cross-entropy with the target's likeliest tokens, plus the error in its feature.

        The output layer would cost more than the head, so a weighted random sample of it estimates the softmax's sum.
        """
        with self._mixed_precision():
            prediction = self._predict(examples, rows, lags, _DROPOUT)
        standing = examples.standing(rows, len(self._tables.output))
        likeliest, echoes = examples.alternatives[rows, :_LIKELIEST], examples.echoes[rows]
        own = torch.cat([likeliest, echoes], dim=1)
        repeated = (echoes[:, :, None] == likeliest[:, None]).any(2) | (examples.kinds[rows] == 0)
        repeated = functional.pad(repeated, (likeliest.shape[1], 0)).to(self._device)
        own_logits = self._own_logits(prediction, own, standing).masked_fill(repeated, _IMPOSSIBLE)

        drawn = torch.rand(len(self._inclusion), generator=self._random) < self._inclusion
        rivals = self._vocabulary[drawn]
        with self._mixed_precision():
            rival_logits = self._shared_logits(prediction, rivals, standing.scatter_(1, own, KINDS))
        weights = -self._inclusion[drawn].log().to(self._device)
        scores = torch.cat([own_logits / _TEMPERATURE, rival_logits / _TEMPERATURE + weights], dim=1).log_softmax(1)
        wanted = (examples.logprobs[rows, :_LIKELIEST].to(scores) / _TEMPERATURE).softmax(1)

        error = (prediction.feature - self._tables.feature(examples.hidden[rows, -1])) / self.tensors["feature.spread"]
        return -(wanted * scores[:, : wanted.shape[1]]).sum(1).mean() + _FEATURE_WEIGHT * error.square().mean()

    @torch.no_grad()
    def ranks(self, examples: Examples, rows: Tensor, lag: int, count: int) -> Tensor:
        """For each row, where the target's likeliest token stands among the head's; `count` if not that high."""
        return torch.cat([self._ranks(examples, part, lag, count) for part in rows.split(1024)])

    def _mixed_precision(self) -> torch.autocast:
        """A CPU with bfloat16 instructions fits a third faster in them. Others would only emulate them."""
        features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # older PyTorch does not say
        return torch.autocast("cpu", torch.bfloat16, enabled=bool(features.get("avx512_bf16")))

    def _ranks(self, examples: Examples, rows: Tensor, lag: int, count: int) -> Tensor:
        prediction = self._predict(examples, rows, examples.earlier[rows].sub(1).clamp(max=lag), 0.0)
        standing = examples.standing(rows, len(self._tables.output))
        echoes = examples.echoes[rows]
        idle = (torch.isin(echoes, self._vocabulary) | (examples.kinds[rows] == 0)).to(self._device)
        echo_logits = self._own_logits(prediction, echoes, standing).masked_fill(idle, -math.inf)
        logits = torch.cat([self._shared_logits(prediction, self._vocabulary, standing), echo_logits], dim=1)
        tokens = torch.cat([self._vocabulary.expand(len(rows), -1), echoes], dim=1)
        guesses = tokens.gather(1, logits.topk(count).indices.cpu())
        return (guesses != examples.alternatives[rows, :1]).cumprod(1).sum(1)

    def _predict(self, examples: Examples, rows: Tensor, lags: Tensor, dropout: float) -> Prediction:
        def linear(name: str, x: Tensor) -> Tensor:
            y = functional.linear(x, self.tensors[name])
            if dropout and name.startswith("down"):
                y = y * (torch.rand(y.shape, generator=self._random) > dropout).to(y) / (1 - dropout)
            return y

        embeddings, device = self._tables.embeddings, self._device
        clues = Clues(
            examples.hidden[rows - 1 - lags].to(device, torch.float32),
            lags.to(device),
            embeddings[examples.tokens[rows]].float(),
            embeddings[examples.echoes[rows, 0]].float(),
            examples.kinds[rows, 0].to(device),
        )
        return predict(self.spec, linear, self.tensors, clues)

    def _own_logits(self, prediction: Prediction, tokens: Tensor, standing: Tensor) -> Tensor:
        """Of other tokens for each row."""
        products = (self._tables.output[tokens].float() @ prediction.feature[:, :, None])[:, :, 0]
        logits = capped(products, self._tables.logit_cap)
        return logits + prediction.bonuses.gather(1, standing.gather(1, tokens).to(self._device, torch.int64))

    def _shared_logits(self, prediction: Prediction, tokens: Tensor, standing: Tensor) -> Tensor:
        """Of the same tokens for all rows. A standing of KINDS rules one out."""
        bonuses = functional.pad(prediction.bonuses, (0, 1), value=_IMPOSSIBLE)
        products = functional.linear(prediction.feature, self._tables.output[tokens].float())
        logits = capped(products, self._tables.logit_cap)
        return logits + bonuses.gather(1, standing[:, tokens].to(self._device, torch.int64))

    def _initial(self, examples: Examples) -> dict[str, Tensor]:
        """A head that predicts the mean feature, and so the commonest tokens, and trusts echoes by their length."""
        spec, tables = self.spec, self._tables
        tensors = {name: torch.zeros(shape) for name, shape in (spec.matrices | spec.vectors).items()}
        for name, (_, inputs) in spec.matrices.items():
            if name != "out":
                tensors[name].normal_(0, (0.4 if name == "hidden" else 0.6) * inputs**-0.5, generator=self._random)
        tensors["lag.gain"] += 1
        tensors["echo.gain"] = torch.tensor(_ECHO_GAINS)
        tensors["out.bias"][-KINDS:] = torch.tensor(_BONUSES)
        rows = examples.training[torch.randperm(len(examples.training), generator=self._random)[:_SAMPLE]]
        for name, x in (("hidden", examples.hidden[rows]), ("token", tables.embeddings[examples.tokens[rows]])):
            tensors[f"{name}.mean"], spread = _moments(x.float())
            tensors[f"{name}.scale"] = 1 / spread
        tensors["feature.mean"], tensors["feature.spread"] = _moments(tables.feature(examples.hidden[rows, -1]))
        return tensors


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Over the rows. An input that hardly varied in training must not be blown up when it does."""
    spread = x.std(0, correction=0)
    return x.mean(0), spread.maximum(0.1 * spread.mean(-1, keepdim=True)).clamp(min=1e-6)
