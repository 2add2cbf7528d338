"""The head's arithmetic, written once: training runs it on PyTorch's matrices, and drafting on a back end's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun.drafters.head.echoes import KINDS
from forerun.runtime.spec import ModelSpec

LAGS = 4
"""How many depths of a tree it tells apart. Deeper nodes count as the last."""


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    hidden_size: int
    """The target's."""
    taps: tuple[int, ...]
    """After how many of the target's layers each hidden state is read."""
    width: int
    blocks: int
    vocabulary: int
    """How many tokens the trimmed output layer keeps."""
    exit_layer: int = field(default=0, repr=False)  # saved fits are matched by the repr, which began without it
    """How many of the target's first layers are run on each node for it."""

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        hidden, width = self.hidden_size, self.width
        shapes = {"hidden": (width, len(self.taps) * hidden), "tokens": (width, 2 * hidden)}
        for block in range(self.blocks):
            shapes |= {f"up.{block}": (4 * width, width), f"down.{block}": (width, 2 * width)}
        return shapes | {"out": (hidden + KINDS, width)} | ({"exit": (width, hidden)} if self.exit_layer else {})

    @property
    def vectors(self) -> dict[str, tuple[int, ...]]:
        hidden, taps = self.hidden_size, len(self.taps)
        shapes: dict[str, tuple[int, ...]] = {
            "hidden.mean": (taps, hidden),
            "hidden.scale": (taps, hidden),
            "hidden.skip": (LAGS, taps, hidden),
            "token.mean": (hidden,),
            "token.scale": (hidden,),
            "token.skip": (hidden,),
            "lag.gain": (LAGS, self.width),
            "lag.bias": (LAGS, self.width),
            "echo.gain": (KINDS,),
            "echo.bias": (KINDS, self.width),
            "out.bias": (hidden + KINDS,),
            "feature.mean": (hidden,),
            "feature.spread": (hidden,),
        }
        return shapes | {f"exit.{name}": (hidden,) for name in ("mean", "scale", "skip") if self.exit_layer}


def deepest_exit(target: ModelSpec) -> int:
    return 0 if target.state_bytes else target.layers // 2


class Clues(NamedTuple):
    """What the head is told about each node."""

    hidden: Tensor
    """[rows, taps, hidden size]: the target's states at the last token that it has read, with a mean square of 1."""
    lags: Tensor
    """The node's depth: how many more tokens lie between that one and the node's own."""
    token: Tensor
    """[rows, hidden size]: the embedding of the node's token."""
    echo: Tensor
    """That of its best echo."""
    echo_kind: Tensor
    exit: Tensor | None = None
    """[rows, hidden size]: the target's state at the node itself after `exit_layer`, with a mean square of 1."""


class Prediction(NamedTuple):
    feature: Tensor
    """What the target's output layer would be given at the node."""
    bonuses: Tensor
    """[rows, KINDS]: what to add to a token's logit, by how it stands in the text. The first column is 0."""


def predict(
    spec: HeadSpec, linear: Callable[[str, Tensor], Tensor], vectors: Mapping[str, Tensor], clues: Clues
) -> Prediction:
    """`linear(name, x)` multiplies by one of `spec.matrices`."""
    lags = clues.lags.clamp(max=LAGS - 1)
    hidden = (clues.hidden - vectors["hidden.mean"]) * vectors["hidden.scale"]
    token, echo = ((each - vectors["token.mean"]) * vectors["token.scale"] for each in (clues.token, clues.echo))
    echo = echo * vectors["echo.gain"][clues.echo_kind, None]

    x = linear("hidden", hidden.flatten(1)) * vectors["lag.gain"][lags] + vectors["lag.bias"][lags]
    x = x + linear("tokens", torch.cat([token, echo], dim=1)) + vectors["echo.bias"][clues.echo_kind]
    carried = (hidden * vectors["hidden.skip"][lags]).sum(1) + token * vectors["token.skip"]
    if clues.exit is not None:
        early = (clues.exit - vectors["exit.mean"]) * vectors["exit.scale"]
        x, carried = x + linear("exit", early), carried + early * vectors["exit.skip"]
    for block in range(spec.blocks):
        gate, up = linear(f"up.{block}", unit_scale(x)).chunk(2, dim=1)
        x = x + linear(f"down.{block}", functional.silu(gate) * up)
    y, bonuses = (linear("out", unit_scale(x)) + vectors["out.bias"]).split([spec.hidden_size, KINDS], dim=1)
    y = y + carried  # takes words that training never met past the narrow middle
    return Prediction(vectors["feature.mean"] + y * vectors["feature.spread"], bonuses - bonuses[:, :1])


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """What a target with this `logit_cap` makes of the products of a feature with its output layer."""
    return logits if cap is None else cap * torch.tanh(logits / cap)


def unit_scale(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)
