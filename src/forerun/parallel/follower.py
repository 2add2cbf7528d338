"""A rank other than 0. It holds its parts of models, and does with them what rank 0 announces."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.errors import ModelError
from forerun.ops import Ops
from forerun.ops.parameters import Parameters
from forerun.ops.platform import Memory
from forerun.ops.replay import Taps
from forerun.ops.transfer import upload
from forerun.ops.types import Batch, HostBatch, Storage
from forerun.paging.layout import CacheSizes, StateSlots
from forerun.parallel.collectives import CONNECTING, Group, SharedMemory
from forerun.parallel.placement import Placement, divide_machine
from forerun.parallel.rank_model import RankModel
from forerun.runtime.batch import Segment
from forerun.runtime.cache import KVCache
from forerun.runtime.loader import load_parameters
from forerun.runtime.model import KvSharingLayers, LayersPass
from forerun.runtime.spec import ModelSpec, Storages, read_spec

Rendezvous = str | tuple[str, int]
"""Where ranks learn each other's addresses: a file on one machine, or rank 0's address and port."""


class LoadRequest(NamedTuple):
    """A model to load."""

    checkpoint: Checkpoint
    dtype: Storage
    quantization: Storage | None
    sizes: CacheSizes
    cache_dtype: Storage
    graphs: tuple[int, int] | None = None
    """The arguments of `Ops.new_graphs`. Every rank captures its own part of a pass, with the sums across ranks."""

    def load_part(self, ops: Ops, group: Group) -> tuple[ModelSpec, Parameters]:
        if self.graphs and not ops.graphs:
            ops.graphs = ops.new_graphs(*self.graphs)
        checkpoint = _on_this_machine(self.checkpoint)
        spec = read_spec(checkpoint).part(group.rank, group.size)
        return spec, load_parameters(checkpoint, spec, ops, Storages.of(self.dtype, self.quantization))


class Follower:
    def __init__(self) -> None:
        self._models: list[tuple[RankModel, KVCache]] = []
        self._attached: dict[int, LayersPass] = {}

    def choose_placement(self, index: int, ranks: int, threads: int | None) -> Placement:
        """This rank's cores, as number `index` of the `ranks` on a machine whose cores rank 0 cannot see."""
        return divide_machine(ranks, drafter=False, threads=threads)[index]

    def place(self, placement: Placement, backend: str) -> tuple[Memory, str]:
        self._ops = placement.occupy(backend)
        return self._ops.platform.memory(), self._ops.name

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
        spec, parameters = request.load_part(self._ops, self._group)
        model = RankModel(spec, self._ops, parameters, self._group)
        self._models.append((model, KVCache(self._ops, spec, request.sizes, request.cache_dtype)))
        return model.nbytes, model.pass_bytes

    def attach(self, index: int, layers: KvSharingLayers) -> None:
        here = replace(layers, checkpoint=_on_this_machine(layers.checkpoint))
        self._attached[index] = here.load(self._models[index][0])

    def follow(self) -> None:
        """Repeat each call that `LeadingModel` announces, on this rank's part, until rank 0 announces None."""
        while message := self._group.listen():
            index, commits, call = message
            model, cache = self._models[index]
            for pages, end, window_pages, slots, path in commits:
                cache.commit(Segment(pages, end, [], [], window_pages, StateSlots(*slots) if slots else None), path)
            match call:
                case ["rows", is_output, tokens]:
                    model.rows(model.output if is_output else model.embeddings, self._tensor(tokens))
                case ["run", columns, is_scratch, layers]:
                    taps = Taps(layers, self._tensor([])) if layers else None  # so that all ranks take the same graph
                    model.run(self._batch(columns), cache.scratch if is_scratch else cache.state, taps)
                case ["layers", columns, is_scratch, first, end]:
                    batch, state = self._batch(columns), cache.scratch if is_scratch else cache.state
                    x = self._receive(batch.rows, model.spec.tap_width)
                    model.run_layers(x, batch, state, range(first, end))
                case ["first", columns, is_scratch, layers]:
                    model.run_first(self._batch(columns), cache.scratch if is_scratch else cache.state, layers)
                case ["attached", columns, is_scratch, width]:
                    batch, state = self._batch(columns), cache.scratch if is_scratch else cache.state
                    self._attached[index](self._receive(batch.rows, width), batch, state)
                case ["logits", rows]:
                    model.logits(self._receive(rows, model.spec.tap_width))

    def _batch(self, columns: list[Any]) -> Batch:
        *first, page_table, window_table, states = columns
        fields = *first, page_table, window_table or page_table, states
        return HostBatch([np.array(field, np.int64) for field in fields], self._ops.device)

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return upload(np.array(values, np.int64), self._ops.device)

    def _receive(self, rows: int, width: int) -> torch.Tensor:
        x = torch.empty(rows, width, dtype=torch.float32, device=self._ops.device)
        self._group.broadcast(x)
        return x


def _on_this_machine(checkpoint: Checkpoint) -> Checkpoint:
    """A hub's model that another machine keeps elsewhere is fetched again, at the same commit."""
    source = checkpoint.adapter.source if checkpoint.adapter else checkpoint.source
    if checkpoint.dummy or (source.folder.is_dir() and checkpoint.source.folder.is_dir()):
        return checkpoint
    if not source.on_hub and not source.folder.is_dir():
        raise ModelError(f"{source.folder} is not on every machine. Put it at that path on each, or give a hub id.")
    name, revision = (checkpoint.name, source.folder.name) if source.on_hub else (source.folder, None)
    here = Checkpoint.open(name, revision, hub=source.hub)
    return replace(here, config=checkpoint.config)
