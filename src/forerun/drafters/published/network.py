"""A published drafter's programs with their weights and their cache, on the target's back end."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.readers import open_tensors, stored_formats
from forerun.checkpoints.tensors import TensorSource
from forerun.drafters.published.base import Published
from forerun.drafters.published.target import lent_by
from forerun.ops.blocks import BlockFormat
from forerun.ops.operations import Store
from forerun.ops.parameters import Matrix, Parameters, Vector
from forerun.ops.program import Program
from forerun.ops.replay import Replay
from forerun.ops.state import KeyValues, State
from forerun.ops.types import Batch, Storage
from forerun.paging.layout import PAGE_SLOTS, CacheSizes, pages_for
from forerun.runtime.batch import Segment, build_batch
from forerun.runtime.cache import allocate
from forerun.runtime.loader import pack_parameters
from forerun.runtime.model import Model
from forerun.runtime.runner import Runner
from forerun.runtime.spec import Storages, matrix_bytes
from forerun.step import MAX_GUESSES

TIMED_PAGES = pages_for(MAX_GUESSES)


class Design:
    """Before the weights are packed. It refuses a tensor that is missing or has another shape."""

    def __init__(
        self,
        kind: Published,
        tensors: TensorSource,
        storages: Storages,
        targets: Storages,
        source: Checkpoint | None = None,
    ) -> None:
        """`storages` are the drafter's, and `targets` the target's."""
        self.kind, self._tensors, self.storages, self._targets = kind, tensors, storages, targets
        self.source = source
        self.programs = kind.record(tensors)
        body = self.programs["body"]
        if "keys" not in self.programs and body.state:
            last = max(place for place, each in enumerate(body.operations) if isinstance(each, Store))
            self.programs["keys"] = Program(body.operations[: last + 1], body.inputs[0], body.inputs)
        named = dict.fromkeys(each for program in self.programs.values() for each in program.parameters)
        self._borrowed = [each for each in lent_by(kind.target.spec) if each in named]
        self._own = [each for each in named if each not in self._borrowed]
        for each in self._own:
            parts = [*each.parts_of(0), *each.parts_of(0, biases=True)] if isinstance(each, Matrix) else [each.part]
            tensors.read(parts)
        self.caches = {each: count for each, count in body.state.items() if isinstance(each, KeyValues)}

    @property
    def formats(self) -> set[BlockFormat]:
        """Those in which its checkpoint has matrices that are quantized already."""
        of = self.source and stored_formats(self.source)
        return {form for each in self._own if of and isinstance(each, Matrix) for form in of(each) if form}

    def weight_bytes(self, split: bool) -> int:
        """Beside a target that is `split` among ranks, it needs whole copies of the tables that it borrows."""
        own = {each.contents: each for each in self._own if isinstance(each, Matrix)}.values()
        copied = {each.tied_to or each for each in self._borrowed if split and isinstance(each, Matrix)}
        sizes = (matrix_bytes(each.size, self.storages.of_matrix(each)) for each in own)
        return sum(sizes) + sum(matrix_bytes(each.size, self._targets.table) for each in copied)

    def page_bytes(self, dtype: Storage) -> int:
        floats = sum(2 * layers * kind.kv_heads * kind.head_dim for kind, layers in self.caches.items())
        return matrix_bytes(PAGE_SLOTS * floats, dtype)

    def load(self, target: Model) -> Parameters:
        left_out = {each for name in self.kind.self_loaded for each in self.programs[name].parameters}
        named = [each for each in self._own if each not in left_out]
        own, lent = pack_parameters(named, self._tensors, target.ops, self.storages), self._lent(target)
        return Parameters({**own.matrices, **lent.matrices}, {**own.vectors, **lent.vectors})

    def _lent(self, model: Model) -> Parameters:
        spec, loaded = self.kind.target.spec, model.parameters
        theirs = dict(zip(lent_by(spec), lent_by(model.spec), strict=True))
        vectors = {a: loaded.vectors[b] for a, b in theirs.items() if isinstance(a, Vector) and isinstance(b, Vector)}
        if model.spec.rank.count == 1:
            return Parameters({spec.embeddings: model.embeddings, spec.output: model.output}, vectors)
        source = open_tensors(self.kind.target.checkpoint, getattr(torch, self._targets.router))
        tables = {spec.embeddings: spec.embeddings, spec.output: spec.output}
        if spec.output.tied_to and source.tie(spec.embeddings.parts[0].name, spec.output.parts[0].name):
            tables[spec.output] = spec.embeddings
        tables = {name: table for name, table in tables.items() if name in self._borrowed}
        copies = pack_parameters(list(tables.values()), source, model.ops, self._targets).matrices
        return Parameters({name: copies[table] for name, table in tables.items()}, vectors)


class Network:
    """Its pages have the numbers of the target's pages for the same text, so they are shared and evicted with those."""

    def __init__(self, design: Design, target: Runner, dtype: Storage) -> None:
        self.ops = ops = target.model.ops
        self.programs: Mapping[str, Program] = design.programs
        self.design = design
        self.target = target
        self.pages = target.cache.sizes.pages
        self.state = allocate(ops, design.caches, CacheSizes(self.pages, window_pages=self.pages), dtype)
        self.scratch = allocate(ops, design.caches, CacheSizes(TIMED_PAGES, window_pages=TIMED_PAGES), dtype)
        parameters = design.load(target.model)
        own = {name: program for name, program in design.programs.items() if name not in design.kind.self_loaded}
        self._replays = {name: Replay(ops, program, parameters) for name, program in own.items()}

    def batch(self, segments: Sequence[Segment]) -> Batch:
        return build_batch(segments, self.ops.device)

    def run(self, name: str, x: Tensor | None, batch: Batch | None = None, state: State | None = None) -> Tensor:
        return self._replays[name].run([] if x is None else [x], batch, state or self.state).output

    def run_layers(self, x: Tensor, batch: Batch, state: State, layers: range) -> Tensor:
        return self._replays["body"].run_layers(x, batch, state, layers)
