"""Which part of a model a rank holds, and a loader that reads no other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.errors import InputError
from forerun.ops.base import Ops
from forerun.ops.types import Activation, Linear, Storage
from forerun.runtime.loader import Loader
from forerun.runtime.spec import ModelSpec


@dataclass(frozen=True)
class Shard:
    """A rank's share of the heads, of the MLP's width and of the vocabulary. Norms are whole on every rank."""

    whole: ModelSpec
    rank: int
    size: int

    @property
    def spec(self) -> ModelSpec:
        """The sizes of this part alone."""
        whole = self.whole
        return replace(
            whole,
            heads=whole.heads // self.size,
            kv_heads=max(whole.kv_heads // self.size, 1),
            intermediate_size=_length(self.span(whole.intermediate_size)),
            vocab_size=_length(self.span(whole.vocab_size)),
        )

    def span(self, width: int) -> slice:
        return slice(self.rank * width // self.size, (self.rank + 1) * width // self.size)

    def key_span(self) -> slice:
        """With fewer key heads than ranks, each is held by all the ranks whose queries read it."""
        first = self.rank * self.whole.kv_heads // self.size
        return slice(first * self.whole.head_dim, (first + self.spec.kv_heads) * self.whole.head_dim)


def check_split(name: str, spec: ModelSpec, size: int, setting: str) -> None:
    """Refuse a number of ranks among which the heads cannot be divided."""
    sizes = [
        count
        for count in range(1, spec.heads + 1)
        if spec.heads % count == 0 and (spec.kv_heads % count == 0 or count % spec.kv_heads == 0)
    ]
    if size not in sizes:
        raise InputError(
            f"{setting} is {size}, which does not divide the {spec.heads} attention heads and {spec.kv_heads} key "
            f"heads of {name}. It can be split among {', '.join(map(str, sizes))} ranks."
        )


class ShardLoader(Loader):
    """Tensors are mapped, not read, until they are packed, so only the shard's part of each comes into memory."""

    def __init__(
        self, shard: Shard, checkpoint: Checkpoint, ops: Ops, dtype: Storage, storage: Storage, tables: Storage
    ) -> None:
        super().__init__(checkpoint, ops, dtype, storage, tables)
        self._shard = shard

    def split_by_outputs(
        self,
        modules: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        activation: Activation = "none",
        transposed: bool = False,
    ) -> Linear:
        cut = self._own_heads if activation == "none" else self._own_rows
        parts = cut([self._read(f"{name}.weight", (size, inputs), transposed) for name, size in modules.items()])
        biases = cut([self._vector(f"{name}.bias", size) for name, size in modules.items()]) if bias else None
        return self.ops.pack(parts, self._storage, torch.cat(biases) if biases else None, activation)

    def split_by_inputs(
        self, module: str, outputs: int, inputs: int, bias: bool = False, transposed: bool = False
    ) -> Linear:
        matrix = self._read(f"{module}.weight", (outputs, inputs), transposed)[:, self._shard.span(inputs)]
        biases = self._vector(f"{module}.bias", outputs) if bias else None
        # The ranks' results are summed, so one of them adds the bias.
        return self.ops.pack([matrix.contiguous()], self._storage, biases if self._shard.rank == 0 else None)

    def token_table(self, module: str, spec: ModelSpec) -> Linear:
        table = self._read(f"{module}.weight", (spec.vocab_size, spec.hidden_size))
        return self.ops.pack(self._own_rows([table]), self._table_storage)

    def _own_rows(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor[self._shard.span(len(tensor))] for tensor in tensors]

    def _own_heads(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Of the queries, keys and values, which some families store as one tensor."""
        shard, whole = self._shard, self._shard.whole
        widths = [heads * whole.head_dim for heads in (whole.heads, whole.kv_heads, whole.kv_heads)]
        queries, keys, values = tensors[0].split(widths) if len(tensors) == 1 else tensors
        return [queries[shard.span(len(queries))], keys[shard.key_span()], values[shard.key_span()]]


def _length(span: slice) -> int:
    return span.stop - span.start
