"""How a program names the weights that it needs, before any is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from forerun.ops.types import Activation, Linear, is_gated

EXPERT = "{expert}"
"""Stands for an expert's number in the name of a tensor."""

Layout = Literal["plain", "transposed", "interleaved", "stacked_either_way"]
"""A transposed matrix is stored as [inputs, outputs]. An interleaved one is too, and where it is fused with another,
their outputs alternate. Of a stack of experts that may be either way, only the shape tells whether it is transposed."""


@dataclass(frozen=True)
class Part:
    """A rank's share of one tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor, outputs first."""
    rows: tuple[range, ...]
    columns: range | None = None
    layout: Layout = "plain"

    @property
    def height(self) -> int:
        return sum(map(len, self.rows))


@dataclass(frozen=True, eq=False)
class Matrix:
    """The rows of its parts, one after another. With a gated activation, the first half of them are the gate's."""

    parts: tuple[Part, ...]
    inputs: int
    biases: tuple[Part, ...] = ()
    activation: Activation = "none"
    role: Literal["layer", "precise", "table", "router"] = "layer"
    """A table has a row for each token. It and a precise matrix keep eight bits, and a router is never quantized."""
    experts: int = 0
    """If not 0, there is one such matrix for each expert."""
    tied_to: "Matrix | None" = None
    """The embeddings, which the config says are this output layer's rows."""
    adds_bias: bool = True
    """Where the ranks' results are summed, only one of them does."""

    @property
    def rows(self) -> int:
        return sum(part.height for part in self.parts)

    @property
    def outputs(self) -> int:
        return self.rows // 2 if is_gated(self.activation) else self.rows

    @property
    def size(self) -> int:
        return self.rows * self.inputs * max(self.experts, 1)

    @property
    def contents(self) -> tuple[object, ...]:
        """Equal for matrices that can share their weights."""
        return tuple(vars(self).values())

    def parts_of(self, expert: int, biases: bool = False) -> list[Part]:
        """Under the names that one expert's have. A matrix without experts is its own expert 0."""
        parts = self.biases if biases else self.parts
        return [replace(part, name=part.name.replace(EXPERT, str(expert))) for part in parts]


@dataclass(frozen=True, eq=False)
class Vector:
    """A small tensor that stays float32."""

    part: Part
    offset: float = 0.0
    """Added to what is stored."""
    dilation: int = 1
    """How far apart the elements of its last axis are put, with zeros between them."""

    def prepared(self, stored: Tensor) -> Tensor:
        spread = stored.new_zeros(*stored.shape[:-1], (stored.shape[-1] - 1) * self.dilation + 1)
        spread[..., :: self.dilation] = stored + self.offset
        return spread


@dataclass(frozen=True)
class NgramTable:
    """A module of hashed n-gram embeddings, for the n-grams from two tokens to `length`."""

    module: str
    length: int
    heads: int
    """For each of those n-grams."""
    width: int
    """Of a row, which is one head's embedding."""

    @property
    def count(self) -> int:
        return (self.length - 1) * self.heads


class Ngrams(NamedTuple):
    """What an `NgramTable` stands for. The first multiplier is the last token's. Each head has a size and an offset."""

    multipliers: NDArray[np.int64]
    sizes: NDArray[np.int64]
    offsets: NDArray[np.int64]
    read: Callable[[NDArray[np.int64]], NDArray[np.float32]]
    """Gives the rows with these numbers."""


@dataclass(frozen=True)
class Parameters:
    """What a program's matrices and vectors stand for, on one back end."""

    matrices: Mapping[Matrix, Linear]
    vectors: Mapping[Vector, Tensor]
    ngrams: Mapping[NgramTable, Ngrams] = field(default_factory=dict)

    def optional(self, vector: Vector | None) -> Tensor | None:
        return None if vector is None else self.vectors[vector]
