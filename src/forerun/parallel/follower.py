"""A rank other than 0. It holds shards, and does with them what rank 0 announces."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.collectives import CONNECTING, Group, SharedMemory
from forerun.errors import ModelError
from forerun.families import load_model, read_spec
from forerun.ops import Ops
from forerun.ops.transfer import upload
from forerun.ops.types import Batch, Storage
from forerun.parallel.placement import Placement, divide_machine
from forerun.runtime.cache import KVCache
from forerun.runtime.sharded import ShardedTransformer
from forerun.runtime.sharding import Shard
from forerun.runtime.transformer import Transformer
from forerun.startup.budget import Memory, memory_of

Rendezvous = str | tuple[str, int]
"""Where ranks learn each other's addresses: a file on one machine, or rank 0's address and port."""


class LoadRequest(NamedTuple):
    """A model to load."""

    checkpoint: Checkpoint
    dtype: Storage
    quantization: Storage | None
    pages: int

    def load_shard(self, ops: Ops, group: Group) -> Transformer:
        checkpoint = _on_this_machine(self.checkpoint)
        shard = Shard(read_spec(checkpoint), group.rank, group.size)
        return load_model(checkpoint, ops, self.dtype, self.quantization, shard=shard)


class Follower:
    def __init__(self) -> None:
        self._models: list[tuple[ShardedTransformer, KVCache]] = []

    def choose_placement(self, index: int, ranks: int) -> Placement:
        """On a machine that rank 0 cannot see, as one of its `ranks`."""
        return divide_machine(ranks, drafter=False)[index]

    def place(self, placement: Placement, backend: str) -> tuple[Memory, str]:
        self._ops = placement.occupy(backend)
        return memory_of(self._ops), self._ops.name

    def join(
        self, rendezvous: Rendezvous, rank: int, size: int, address: str, shared_memory: SharedMemory | None
    ) -> None:
        store: distributed.Store
        if isinstance(rendezvous, str):
            store = distributed.FileStore(rendezvous, size)
        else:
            store = distributed.TCPStore(*rendezvous, timeout=CONNECTING)
        self._group = Group(store, rank, size, address, self._ops.device, shared_memory)

    def load(self, request: LoadRequest) -> tuple[int, int]:
        """Returns the bytes that it holds, and those that a pass reads."""
        model = ShardedTransformer(request.load_shard(self._ops, self._group), self._group)
        self._models.append((model, KVCache(self._ops, model.own_spec, request.pages, request.dtype)))
        return model.nbytes, model.pass_bytes

    def follow(self) -> None:
        """Until rank 0 announces None."""
        while message := self._group.listen():
            index, commits, call = message
            model, cache = self._models[index]
            for commit in commits:
                cache.commit(*commit)
            match call:
                case ["rows", is_output, tokens]:
                    model.rows(model.output if is_output else model.embeddings, self._tensor(tokens))
                case ["run", is_scratch, layers, columns]:
                    batch = Batch(*map(self._tensor, columns))
                    pages = cache.scratch if is_scratch else cache.pages
                    model.run(self._receive(model, len(batch.tokens)), pages, batch, layers and range(*layers))
                case ["logits", rows]:
                    model.logits(self._receive(model, rows))

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return upload(np.array(values, np.int64), self._ops.device)

    def _receive(self, model: ShardedTransformer, rows: int) -> torch.Tensor:
        x = torch.empty(rows, model.spec.hidden_size, dtype=torch.float32, device=self._ops.device)
        self._group.broadcast(x)
        return x


def _on_this_machine(checkpoint: Checkpoint) -> Checkpoint:
    """A hub's model that another machine keeps elsewhere is fetched again, at the same commit."""
    source = checkpoint.adapter.source if checkpoint.adapter else checkpoint.source
    if checkpoint.dummy or (source.folder.is_dir() and checkpoint.source.folder.is_dir()):
        return checkpoint
    if not source.on_hub and not source.folder.is_dir():
        raise ModelError(f"{source.folder} is not on every machine. Put it at that path on each, or give a hub id.")
    return Checkpoint.open(source.name, source.folder.name) if source.on_hub else Checkpoint.open(source.folder)
