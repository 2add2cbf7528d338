"""A loaded model of any family."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.ops.base import AddUp, Ops
from forerun.ops.operations import Map
from forerun.ops.parameters import Parameters
from forerun.ops.replay import Replay, Replayed, Taps
from forerun.ops.state import State
from forerun.ops.types import Batch, Linear
from forerun.runtime.spec import ModelSpec


class OutputNorm(NamedTuple):
    """What turns a last hidden state with a mean square of 1 into a vector whose product with `output` is the logits.

    It includes a factor on the logits, but not a cap on them. With a bias it is a layer norm.
    """

    weight: Tensor
    bias: Tensor | None


LayersPass = Callable[[Tensor, Batch, State], Tensor]
"""From the hidden states before some layers to those after them."""


@dataclass(frozen=True)
class KvSharingLayers(ABC):
    """Another checkpoint's layers that attend to a model's KV cache, and so are split among the ranks as that is.

    It is plain data, so that it can cross to their processes.
    """

    checkpoint: Checkpoint

    @abstractmethod
    def load(self, model: "Model") -> LayersPass:
        """The part that goes with this rank's part of the model."""


class Model:
    def __init__(self, spec: ModelSpec, ops: Ops, parameters: Parameters, add_up: AddUp | None = None) -> None:
        self.spec = spec
        self.ops = ops
        self.parameters = parameters
        self.embeddings, self.output = parameters.matrices[spec.embeddings], parameters.matrices[spec.output]
        self.add_up = add_up
        self._body = Replay(ops, spec.body, parameters, add_up)
        self._head = Replay(ops, spec.head, parameters, add_up)

    @property
    def nbytes(self) -> int:
        """Memory of the matrices, tied ones counted once."""
        return sum(matrix.nbytes for matrix in set(self.parameters.matrices.values()))

    @property
    def pass_bytes(self) -> int:
        """Bytes of weights that a pass over one row reads."""
        return self.layer_bytes() + sum(
            self.parameters.matrices[each].nbytes for each, _ in self.spec.head.multiplied()
        )

    def layer_bytes(self, layers: range | None = None) -> int:
        """The part of that which these layers read."""
        multiplied = self.spec.body.multiplied(layers=layers)
        return round(sum(self.parameters.matrices[matrix].nbytes * share for matrix, share in multiplied))

    @property
    def output_norm(self) -> OutputNorm:
        operations, vectors, norm = self.spec.head.operations, self.parameters.vectors, self.spec.last_norm
        assert norm and norm.weight
        scale = math.prod(operation.scale for operation in operations if isinstance(operation, Map))
        return OutputNorm(vectors[norm.weight] * scale, vectors[norm.bias] * scale if norm.bias else None)

    @property
    def logit_cap(self) -> float | None:
        """The bound of the logits, if they end as cap * tanh(logits / cap)."""
        last = self.spec.head.operations[-1]
        return last.scale if isinstance(last, Map) and last.function == "tanh" else None

    def rows(self, table: Linear, tokens: Tensor) -> Tensor:
        """These tokens' rows of `embeddings` or of `output`."""
        return self.ops.embed(table, tokens)

    def run(self, batch: Batch, state: State, taps: Taps | None = None) -> Replayed:
        """Every row's hidden state after the last layer. The rows' keys, values and recurrent state are stored."""
        return self._body.run((), batch, state, taps)

    def run_layers(self, x: Tensor, batch: Batch, state: State, layers: range) -> Tensor:
        """The same for some of the layers, from the hidden states before them."""
        return self._body.run_layers(x, batch, state, layers)

    def run_first(self, batch: Batch, state: State, layers: int) -> Tensor:
        """The same for the first layers."""
        return self._body.run_layers(None, batch, state, range(layers)).clone()

    def attach(self, layers: KvSharingLayers) -> LayersPass:
        return layers.load(self)

    def logits(self, x: Tensor) -> Tensor:
        return self._head.run([x]).output
