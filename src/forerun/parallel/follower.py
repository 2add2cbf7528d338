"""A rank other than 0. It holds its parts of models, and does with them what rank 0 announces."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.collectives import CONNECTING, Group, SharedMemory
from forerun.errors import ModelError
from forerun.ops import Ops
from forerun.ops.parameters import Parameters
from forerun.ops.transfer import upload
from forerun.ops.types import Batch, Storage
from forerun.parallel.placement import Placement, divide_machine
from forerun.runtime.batch import Segment
from forerun.runtime.cache import Cache
from forerun.runtime.graphs import GraphRecorder, Graphs
from forerun.runtime.guest import Guest, GuestPass
from forerun.runtime.loader import load_parameters
from forerun.runtime.rank_model import RankModel
from forerun.runtime.spec import ModelSpec, Storages, read_spec
from forerun.startup.budget import Memory, memory_of
from forerun.step import CacheSizes, StateSlots

Rendezvous = str | tuple[str, int]
"""Where ranks learn each other's addresses: a file on one machine, or rank 0's address and port."""


class LoadRequest(NamedTuple):
    """A model to load."""

    checkpoint: Checkpoint
    dtype: Storage
    quantization: Storage | None
    sizes: CacheSizes
    cache_dtype: Storage
    padding: int = 0

    def load_part(self, ops: Ops, group: Group) -> tuple[ModelSpec, Parameters]:
        checkpoint = _on_this_machine(self.checkpoint)
        spec = read_spec(checkpoint).part(group.rank, group.size)
        return spec, load_parameters(checkpoint, spec, ops, Storages.of(self.dtype, self.quantization))


class Follower:
    def __init__(self) -> None:
        self._models: list[tuple[RankModel, Cache]] = []
        self._guests: dict[int, GuestPass] = {}
        self._graphs: dict[int, Graphs] = {}

    def choose_placement(self, index: int, ranks: int, threads: int | None) -> Placement:
        """On a machine that rank 0 cannot see, as one of its `ranks`."""
        return divide_machine(ranks, drafter=False, threads=threads)[index]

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
        spec, parameters = request.load_part(self._ops, self._group)
        model = RankModel(spec, self._ops, parameters, self._group)
        self._models.append((model, Cache(self._ops, spec, request.sizes, request.cache_dtype, request.padding)))
        return model.nbytes, model.pass_bytes

    def host(self, index: int, guest: Guest) -> None:
        here = replace(guest, checkpoint=_on_this_machine(guest.checkpoint))
        self._guests[index] = here.load(self._models[index][0])

    def follow(self) -> None:
        """Until rank 0 announces None."""
        while message := self._group.listen():
            index, commits, call = message
            model, cache = self._models[index]
            for pages, end, window_pages, slots, path in commits:
                cache.commit(_segment(pages, end, [], [], window_pages, slots), path)
            match call:
                case ["rows", is_output, tokens]:
                    model.rows(model.output if is_output else model.embeddings, self._tensor(tokens))
                case ["run", columns, is_scratch]:
                    model.run(self._batch(columns), cache.scratch if is_scratch else cache.state)
                case ["layers", columns, is_scratch, first, end]:
                    batch, state = self._batch(columns), cache.scratch if is_scratch else cache.state
                    x = self._receive(len(batch.tokens), model.spec.hidden_size)
                    model.run_layers(x, batch, state, range(first, end))
                case ["first", columns, is_scratch, layers]:
                    model.run_first(self._batch(columns), cache.scratch if is_scratch else cache.state, layers)
                case ["capture", most_pages, buckets]:
                    record = GraphRecorder(self._ops.device) if self._ops.can_capture else lambda work: work
                    self._graphs[index] = Graphs(model, cache, record, most_pages, buckets, ())
                case ["replay", segments]:
                    self._graphs[index].replay([_segment(*fields) for fields in segments])
                case ["guest", columns, is_scratch, width]:
                    batch, state = self._batch(columns), cache.scratch if is_scratch else cache.state
                    self._guests[index](self._receive(len(batch.tokens), width), batch, state)
                case ["logits", rows]:
                    model.logits(self._receive(rows, model.spec.hidden_size))

    def _batch(self, columns: list[Any]) -> Batch:
        *first, page_table, window_table, states = columns
        return Batch(*map(self._tensor, (*first, page_table, window_table or page_table, states)))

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


def _segment(
    pages: list[int],
    start: int,
    text: list[int],
    guesses: list[list[int]],
    window_pages: list[int] | None,
    slots: list[int] | None,
    is_long: bool = False,
) -> Segment:
    """From JSON, which has no tuples."""
    pairs = [(token, ancestry) for token, ancestry in guesses]
    return Segment(pages, start, text, pairs, window_pages, StateSlots(*slots) if slots else None, is_long)
