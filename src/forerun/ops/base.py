"""The contract of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from forerun.ops.types import Activation, Attention, Batch, Block, Draw, Linear, Norm, Pages, Storage

Stack = Callable[[Tensor, Pages, Batch, range], None]
"""Runs a range of a model's layers over the rows, in place."""


class Ops(ABC):
    """Kernels. A row's result does not depend on which other rows are there, bit for bit (the reference excepted)."""

    name: str
    device: torch.device

    @abstractmethod
    def pack(
        self, parts: Sequence[Tensor], storage: Storage, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        """Copy, round and lay out a matrix whose rows are those of `parts`, each [outputs, inputs] on the host.

        SwiGLU takes two parts, the gate and the up projection. The result keeps no reference to `parts`.
        """

    @abstractmethod
    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        """These rows of the matrix, so that tied embeddings are stored once."""

    @abstractmethod
    def linear(self, x: Tensor, weights: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        """activation(norm(x) @ weights.T + bias). With `add_to`, adds that to it in place and returns it."""

    @abstractmethod
    def new_pages(self, layers: int, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Pages:
        """A cache whose host memory is not touched until it is used."""

    @abstractmethod
    def attend(self, qkv: Tensor, attention: Attention, pages: Pages, layer: int, batch: Batch) -> Tensor:
        """Rotate, store every row's key and value in its slot, then attend over the cache. May overwrite `qkv`."""

    @abstractmethod
    def move(self, pages: Pages, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copy slots, numbered `page * PAGE_SLOTS + offset`, in every layer. No source is an earlier destination."""

    @abstractmethod
    def choose(self, logits: Tensor, draws: Sequence[Draw], count: int = 1) -> list[list[tuple[int, float]]]:
        """For each row, the `count` best (token, logit + temperature * noise) that pass its filters, best first.

        The first is an exact sample. Ties go to the lower id, and a logit of -inf is never chosen. A row that holds
        NaN or +inf gives an empty list.
        """

    def stack(self, blocks: Sequence[Block]) -> Stack:
        """Bind a model's layers. A back end may fuse them, if it gives the same bits as this."""

        def run(x: Tensor, pages: Pages, batch: Batch, layers: range) -> None:
            for layer in layers:
                block = blocks[layer]
                qkv = self.linear(x, block.qkv, block.attention_norm)
                self.linear(self.attend(qkv, block.attention, pages, layer, batch), block.out, add_to=x)
                self.linear(self.linear(x, block.up, block.mlp_norm), block.down, add_to=x)

        return run
