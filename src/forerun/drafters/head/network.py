"""The head's network, as a recorded program. Drafting replays it on a back end, and training on PyTorch's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun.drafters.head.continuations import KINDS
from forerun.ops import Ops
from forerun.ops.parameters import Matrix, Parameters, Vector
from forerun.ops.program import Program
from forerun.ops.recording import Storage, Value, Weights, record
from forerun.ops.replay import Replay, Taps
from forerun.ops.types import Linear
from forerun.runtime.spec import ModelSpec

DEPTHS = 4
"""How many depths of a tree a head tells apart. Deeper nodes count as the last."""

_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """A head's sizes and stored tensors. In the tensors' names, "lag" is the depth and "echo" the continuation."""

    hidden_size: int
    """The target's."""
    taps: tuple[int, ...]
    """After how many of the target's layers each hidden state is read."""
    width: int
    blocks: int
    vocabulary: int
    """How many tokens the trimmed output layer keeps."""
    exit_layer: int = field(default=0, repr=False)  # saved fits are matched by the repr, which began without it
    """How many of the target's first layers are run on each node for the head."""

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
            "hidden.skip": (DEPTHS, taps, hidden),
            "token.mean": (hidden,),
            "token.scale": (hidden,),
            "token.skip": (hidden,),
            "lag.gain": (DEPTHS, self.width),
            "lag.bias": (DEPTHS, self.width),
            "echo.gain": (KINDS,),
            "echo.bias": (KINDS, self.width),
            "out.bias": (hidden + KINDS,),
            "feature.mean": (hidden,),
            "feature.spread": (hidden,),
        }
        return shapes | {f"exit.{name}": (hidden,) for name in ("mean", "scale", "skip") if self.exit_layer}

    @cached_property
    def program(self) -> Program:
        size, tapped = self.hidden_size, len(self.taps) * self.hidden_size
        widths = [tapped, tapped, DEPTHS, size, size, KINDS] + ([size] if self.exit_layer else [])
        return record(partial(_network, self), *widths)


def _network(
    spec: HeadSpec,
    weights: Weights,
    ones: Value,
    hidden: Value,
    depth: Value,
    token: Value,
    continuation: Value,
    kind: Value,
    early: Value | None = None,
) -> Value:
    """From `Nodes` to a `Prediction`, whose bonuses are tapped since a program has one output.

    A program can only multiply by a stored tensor. So a vector that is added is first multiplied by `ones`, and a
    table's row is picked by a product with `depth` or `kind`, which are one-hot.
    """
    size, width = spec.hidden_size, spec.width

    def constant(name: str, columns: int, sign: float = 1.0) -> Value:
        return weights.scale(ones.split(columns, ones.span.width - columns)[0], name, columns, sign)

    def row_of(table: str, one_hot: Value, columns: int) -> Value:
        return weights.stored_as("transposed").linear(one_hot, table, columns)

    def standardized(x: Value, name: str) -> Value:
        return weights.scale(x + constant(f"{name}.mean", x.span.width, -1), f"{name}.scale", x.span)

    hidden = standardized(weights.norm(hidden, None, _EPS, head_dim=size), "hidden")
    token = standardized(token, "token")
    continuation = standardized(continuation, "token") * row_of("echo.gain", kind, 1)

    x = weights.linear(hidden, "hidden", width) * row_of("lag.gain", depth, width) + row_of("lag.bias", depth, width)
    x = x + weights.project_joined([token, continuation], {"tokens": width})[0] + row_of("echo.bias", kind, width)
    # The skip connection takes words that training never met past the narrow blocks.
    by_tap = (hidden * row_of("hidden.skip", depth, hidden.span.width)).split(*[size] * len(spec.taps))
    skip = reduce(add, by_tap) + weights.scale(token, "token.skip", size)
    if early:
        early = standardized(weights.norm(early, None, _EPS), "exit")
        x, skip = x + weights.linear(early, "exit", width), skip + weights.scale(early, "exit.skip", size)

    for block in range(spec.blocks):
        gate, up = weights.linear(weights.norm(x, None, _EPS), f"up.{block}", 4 * width).split(2 * width, 2 * width)
        x = x + weights.linear(gate.apply("silu") * up, f"down.{block}", width)

    y, bonuses = weights.linear(weights.norm(x, None, _EPS), "out", size + KINDS, bias=True).split(size, KINDS)
    (bonuses + bonuses.split(1, KINDS - 1)[0] * -1).tap()
    return weights.scale(y + skip, "feature.spread", size) + constant("feature.mean", size)


class Nodes(NamedTuple):
    """What a head is told about each node of a tree."""

    hidden: Tensor
    """[rows, taps, hidden size]: the target's states at the last token that the target has read."""
    depths: Tensor
    """How many tokens lie between that token and the node's own."""
    token: Tensor
    """[rows, hidden size]: the embedding of the node's token."""
    continuation: Tensor
    """The embedding of the node's best n-gram continuation."""
    kinds: Tensor
    """That continuation's kind."""
    exit: Tensor | None = None
    """[rows, hidden size]: the target's state at the node itself after `exit_layer` layers."""


class Prediction(NamedTuple):
    feature: Tensor
    """What the target's output layer would be given at the node."""
    bonuses: Tensor
    """[rows, KINDS]: what to add to a token's logit, by how the token stands in the text. The first column is 0."""


class Network:
    """A head's program with its stored tensors, on a back end."""

    def __init__(self, spec: HeadSpec, tensors: Mapping[str, Tensor], ops: Ops, storage: Storage) -> None:
        def packed(matrix: Matrix) -> Linear:
            (part,) = matrix.parts
            tensor = tensors[part.name.removesuffix(".weight")]
            if part.layout == "transposed":  # a table with a row for each depth or kind
                return ops.pack([tensor.reshape(matrix.inputs, -1).T], "float32")
            if part.columns and len(part.columns) < tensor.shape[1]:
                tensor = tensor[:, part.columns.start : part.columns.stop]
            return ops.pack([tensor], storage, tensors[matrix.biases[0].name] if matrix.biases else None)

        named = spec.program.parameters
        matrices = {each: packed(each) for each in named if isinstance(each, Matrix)}
        vectors = {
            each: tensors[each.part.name].flatten().to(ops.device, torch.float32, copy=True)
            for each in named
            if isinstance(each, Vector)
        }
        self._replay = Replay(ops, spec.program, Parameters(matrices, vectors))
        self._one, self._depths, self._kinds = (torch.eye(size, device=ops.device) for size in (1, DEPTHS, KINDS))

    def predict(self, nodes: Nodes) -> Prediction:
        hidden = nodes.hidden.flatten(1)
        depth, kind = self._depths[nodes.depths.clamp(max=DEPTHS - 1)], self._kinds[nodes.kinds]
        inputs = [self._one.expand_as(hidden), hidden, depth, nodes.token, nodes.continuation, kind]
        inputs += [] if nodes.exit is None else [nodes.exit]
        feature, tapped = self._replay.run(inputs, taps=Taps([0], torch.arange(len(hidden), device=hidden.device)))
        assert tapped is not None
        return Prediction(feature, tapped[:, 0])


def deepest_exit(target: ModelSpec) -> int:
    """The most layers that an early exit may run. A model with recurrent layers can have none."""
    return 0 if target.state_bytes else target.layers // 2


def unit_scale(x: Tensor) -> Tensor:
    """Scaled to a mean square of 1."""
    return functional.rms_norm(x, x.shape[-1:], eps=_EPS)
