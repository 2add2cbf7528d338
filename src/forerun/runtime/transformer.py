"""A loaded model of any family: embeddings, a stack of blocks, and an output layer."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from forerun.ops.base import Ops, Stack
from forerun.ops.types import Batch, Block, Linear, Norm, Pages
from forerun.runtime.spec import ModelSpec


class Transformer:
    def __init__(
        self,
        spec: ModelSpec,
        ops: Ops,
        embeddings: Linear,
        blocks: Sequence[Block],
        norm: Norm,
        output: Linear,
        positions: Linear | None = None,
    ) -> None:
        self.spec = spec
        self.ops = ops
        self.embeddings = embeddings
        self.blocks = tuple(blocks)
        self.norm = norm
        self.output = output
        self.positions = positions

    @cached_property
    def _stack(self) -> Stack:
        return self.ops.stack(self.blocks)

    @property
    def nbytes(self) -> int:
        """Memory of the matrices, tied ones counted once."""
        matrices = {self.embeddings, self.output, self.positions}
        matrices.update(*((block.qkv, block.out, block.up, block.down) for block in self.blocks))
        return sum(matrix.nbytes for matrix in matrices if matrix is not None)

    @property
    def pass_bytes(self) -> int:
        """Bytes of weights that one pass reads."""
        return self.output.nbytes + sum(m.nbytes for b in self.blocks for m in (b.qkv, b.out, b.up, b.down))

    def rows(self, table: Linear, tokens: Tensor) -> Tensor:
        """These tokens' rows of `embeddings` or of `output`."""
        return self.ops.embed(table, tokens)

    def embed(self, batch: Batch) -> Tensor:
        x = self.rows(self.embeddings, batch.tokens)
        if self.positions is not None:
            x += self.ops.embed(self.positions, batch.positions)
        return x

    def run(self, x: Tensor, pages: Pages, batch: Batch, layers: range | None = None) -> None:
        """Pass the rows through these layers (by default all) in place, and store their keys and values."""
        self._stack(x, pages, batch, range(len(self.blocks)) if layers is None else layers)

    def logits(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.output, self.norm)
