"""A sharded model as rank 0 sees it: like any other, so that runners and drafters need not know."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from typing import Any

from torch import Tensor

from forerun.ops import Ops
from forerun.ops.types import Batch, Linear, Pages, Storage
from forerun.parallel.follower import LoadRequest
from forerun.parallel.ranks import Ranks
from forerun.runtime.cache import KVCache
from forerun.runtime.graphs import GraphRunner
from forerun.runtime.runner import Runner
from forerun.runtime.sharded import ShardedTransformer
from forerun.runtime.spec import ModelSpec
from forerun.runtime.transformer import Transformer
from forerun.startup.gpu import on_gpu


class LeadingTransformer(ShardedTransformer):
    """Announces each call to the followers, then takes its own part in it."""

    def __init__(
        self, part: Transformer, request: LoadRequest, ranks: Ranks, followers_sizes: Sequence[tuple[int, int]]
    ) -> None:
        """For the model that `ranks` loaded last."""
        super().__init__(part, ranks.group)
        self.sizes = [(self.nbytes, self.pass_bytes), *followers_sizes]
        """For each rank, the bytes that it holds and those that it reads in a pass."""
        self.cache = _LeadingCache(self.ops, self.own_spec, request.pages, request.dtype)
        self._ranks = ranks
        self._index = ranks.models - 1

    def rows(self, table: Linear, tokens: Tensor) -> Tensor:
        with self._leading("rows", table is self.output, tokens.tolist()):
            return super().rows(table, tokens)

    def run(self, x: Tensor, pages: Pages, batch: Batch, layers: range | None = None) -> None:
        columns = [getattr(batch, field.name).tolist() for field in fields(Batch)]
        is_scratch = [self.cache.pages, self.cache.scratch].index(pages)  # the followers have no other cache
        with self._leading("run", is_scratch, None if layers is None else [layers.start, layers.stop], columns):
            self._group.broadcast(x.contiguous())
            super().run(x, pages, batch, layers)

    def logits(self, x: Tensor) -> Tensor:
        with self._leading("logits", len(x)):
            self._group.broadcast(x.contiguous())
            return super().logits(x)

    def _leading(self, *call: Any) -> AbstractContextManager[None]:
        commits, self.cache.commits = self.cache.commits, []
        return self._ranks.leading([self._index, commits, call])


class _LeadingCache(KVCache):
    def __init__(self, ops: Ops, spec: ModelSpec, pages: int, dtype: Storage) -> None:
        super().__init__(ops, spec, pages, dtype)
        self.commits: list[Any] = []
        """Those that the followers have yet to make. They go with the next call."""

    def commit(self, pages: Sequence[int], end: int, path: Sequence[int]) -> None:
        if any(offset != place for place, offset in enumerate(path)):
            self.commits.append([list(pages), end, list(path)])
            super().commit(pages, end, path)


def load_on_ranks(request: LoadRequest, ops: Ops, ranks: Ranks) -> Runner:
    request.checkpoint.fetch_weights()  # once, and with a progress bar
    if on_gpu(ops):
        request = request._replace(pages=request.pages + 1)  # the runner's own
    sizes, part = ranks.load(request, lambda: request.load_shard(ops, ranks.group))
    model = LeadingTransformer(part, request, ranks, sizes)
    # Each pass is announced from the host, so it cannot be a graph.
    return GraphRunner(model, model.cache, record=None) if on_gpu(ops) else Runner(model, model.cache)
