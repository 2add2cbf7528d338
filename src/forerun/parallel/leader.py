"""A split model as rank 0 sees it: like any other, so that runners and drafters need not know."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor

from forerun.config import EngineConfig
from forerun.ops import Ops
from forerun.ops.parameters import Parameters
from forerun.ops.replay import Replayed, Taps
from forerun.ops.state import State
from forerun.ops.types import Batch, Linear
from forerun.parallel.follower import LoadRequest
from forerun.parallel.rank_model import RankModel
from forerun.parallel.ranks import Ranks
from forerun.runtime.batch import Segment
from forerun.runtime.cache import KVCache
from forerun.runtime.model import KvSharingLayers, LayersPass
from forerun.runtime.runner import Runner
from forerun.runtime.spec import ModelSpec, read_spec
from forerun.startup.profiling import graph_limits


class LeadingModel(RankModel):
    """Announces each call to the followers, then takes its own part in it."""

    def __init__(
        self,
        spec: ModelSpec,
        ops: Ops,
        parameters: Parameters,
        request: LoadRequest,
        ranks: Ranks,
        followers_sizes: Sequence[tuple[int, int]],
    ) -> None:
        """This is rank 0's part of the model that `ranks` loaded last."""
        super().__init__(spec, ops, parameters, ranks.group)
        self.sizes = [(self.nbytes, self.pass_bytes), *followers_sizes]
        """For each rank, the bytes that it holds and those that it reads in a pass."""
        self.cache = _LeadingCache(ops, spec, request)
        self._ranks = ranks
        self._index = ranks.models - 1

    def rows(self, table: Linear, tokens: Tensor) -> Tensor:
        with self.leading("rows", table is self.output, tokens.tolist()):
            return super().rows(table, tokens)

    def run(self, batch: Batch, state: State, taps: Taps | None = None) -> Replayed:
        with self.leading("run", *self._described(batch, state), list(taps.layers if taps else ())):
            return super().run(batch, state, taps)

    def run_layers(self, x: Tensor, batch: Batch, state: State, layers: range) -> Tensor:
        with self.leading("layers", *self._described(batch, state), layers.start, layers.stop):
            self._group.broadcast(x.contiguous())
            return super().run_layers(x, batch, state, layers)

    def run_first(self, batch: Batch, state: State, layers: int) -> Tensor:
        with self.leading("first", *self._described(batch, state), layers):
            return super().run_first(batch, state, layers)

    def logits(self, x: Tensor) -> Tensor:
        with self.leading("logits", len(x)):
            self._group.broadcast(x.contiguous())
            return super().logits(x)

    def attach(self, layers: KvSharingLayers) -> LayersPass:
        own = self._ranks.attach(self._index, layers, partial(layers.load, self))

        def run(x: Tensor, batch: Batch, state: State) -> Tensor:
            with self.leading("attached", *self._described(batch, state), x.shape[1]):
                self._group.broadcast(x.contiguous())
                return own(x, batch, state)

        return run

    def _described(self, batch: Batch, state: State) -> tuple[list[Any], int]:
        """The batch's fields, and whether the state is the scratch one: the followers have no third."""
        *columns, window_table, states = (column.tolist() for column in batch.arrays())
        is_scratch = [self.cache.state, self.cache.scratch].index(state)
        return [*columns, window_table if self.spec.window else None, states], is_scratch

    def leading(self, *call: Any) -> AbstractContextManager[None]:
        commits, self.cache.commits = self.cache.commits, []
        return self._ranks.leading([self._index, commits, call])


class _LeadingCache(KVCache):
    def __init__(self, ops: Ops, spec: ModelSpec, request: LoadRequest) -> None:
        super().__init__(ops, spec, request.sizes, request.cache_dtype)
        self.commits: list[Any] = []
        """Those that the followers have yet to make. They go with the next call."""

    def commit(self, segment: Segment, path: Sequence[int]) -> None:
        if (path and self.state.recurrent) or any(offset != place for place, offset in enumerate(path)):
            end, window_pages = segment.start + len(segment.text), segment.window_pages and list(segment.window_pages)
            self.commits.append([list(segment.pages), end, window_pages, segment.state, list(path)])
            super().commit(segment, path)


def load_on_ranks(request: LoadRequest, config: EngineConfig, ops: Ops, ranks: Ranks) -> Runner:
    request.checkpoint.fetch_weights()  # once, and with a progress bar
    request = request._replace(graphs=graph_limits(ops, config, read_spec(request.checkpoint), request.sizes))
    sizes, (spec, parameters) = ranks.load(request, lambda: request.load_part(ops, ranks.group))
    model = LeadingModel(spec, ops, parameters, request, ranks, sizes)
    return Runner(model, model.cache)
