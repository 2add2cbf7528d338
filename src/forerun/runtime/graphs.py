"""Runs passes on a GPU, as CUDA graphs: launching a pass's kernels one by one takes longer than running them."""

import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from forerun.ops.transfer import upload
from forerun.ops.types import Batch
from forerun.runtime.batch import Guess, Segment, lay_out
from forerun.runtime.cache import KVCache
from forerun.runtime.cost import PassCost
from forerun.runtime.runner import Runner
from forerun.runtime.transformer import Transformer

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
"""The row counts that get a graph. A pass is padded to the next, or runs eagerly if it is larger than all."""

_MEASURED_ROWS = (1, 2, 4, 8, 16, 32, 64, 96, 128)
_ROUNDS = 3
_COLUMNS = 5  # of a batch: tokens, positions, slots, prefixes and masks

Work = Callable[[], None]
Recorder = Callable[[Work], Work]
"""Given work that depends on nothing but the contents of device memory, returns a quicker way to do it."""


class GraphRecorder:
    """Its graphs share their working memory, so they must not run at once, and each must copy its result out."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        with torch.cuda.device(self._device):
            work()  # compiles and loads the kernels, which a capture does not allow
            graph = torch.cuda.CUDAGraph()
            # "thread_local" lets other engines of this process go on using the GPU meanwhile.
            with _no_collection(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                work()
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing the graph of an engine that was closed would spoil a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def padding(page: int, rows: int) -> Segment:
    """Rows that all write the same key to the first slot of `page`, and see nothing else."""
    return Segment([page], 0, [], [Guess(0, 1)] * rows)


class StaticBatch:
    """A batch of a fixed size at a fixed address. It has as many sequences as rows, the last ones empty."""

    def __init__(self, rows: int, page_table: Tensor, scratch: int) -> None:
        self._rows = rows
        self._scratch = scratch
        self._buffer = page_table.new_zeros((_COLUMNS + 1) * rows + 1)
        tokens, positions, slots, prefixes, masks, starts = self._buffer.split([rows] * _COLUMNS + [rows + 1])
        self.batch = Batch(tokens, positions, slots, prefixes, masks, starts, page_table[:rows])

    def fill(self, segments: Sequence[Segment]) -> None:
        """What earlier passes left in the rest of the page table is never read."""
        spare = padding(self._scratch, self._rows - sum(segment.rows for segment in segments))
        columns, starts, table = lay_out([segment for segment in (*segments, spare) if segment.rows])
        packed = np.concatenate([columns.ravel(), starts, np.full(self._rows + 1 - len(starts), self._rows, np.int64)])
        device = self._buffer.device
        self._buffer.copy_(upload(packed, device))
        self.batch.page_table[: len(table), : table.shape[1]].copy_(upload(table, device))


class GraphRunner(Runner):
    """The cache's last page is its own, for padding and for timing. It never waits for the device but to time it.

    The output layer is launched while the graph runs, for just the rows that need it.
    """

    def __init__(
        self,
        model: Transformer,
        cache: KVCache,
        record: Recorder | None,
        most_pages: int = 1,
        buckets: Sequence[int] = BUCKETS,
    ) -> None:
        """Without `record`, every pass runs eagerly. So does one with a sequence of more than `most_pages`."""
        super().__init__(model, cache)
        self._scratch = cache.pages.keys.shape[1] - 1
        self._most_pages = most_pages
        self._graphs: dict[int, tuple[StaticBatch, Work]] = {}
        if record is None:
            return
        device = model.ops.device
        self._hidden = torch.empty(max(buckets), model.spec.hidden_size, dtype=torch.float32, device=device)
        page_table = torch.zeros(max(buckets), most_pages, dtype=torch.int64, device=device)
        for rows in sorted(buckets, reverse=True):  # the smaller ones then find their memory in the largest's
            static = StaticBatch(rows, page_table, self._scratch)
            static.fill([])
            self._graphs[rows] = static, record(partial(_pass, model, cache, static.batch, self._hidden[:rows]))
        # The kernels that stay outside the graphs compile now too, and not in the first request.
        self.run([padding(self._scratch, 1)], [0])
        cache.commit([self._scratch], 0, [1])

    def states(self, segments: Sequence[Segment]) -> Tensor:
        """The next pass may overwrite the result."""
        rows = sum(segment.rows for segment in segments)
        bucket = min((bucket for bucket in self._graphs if bucket >= rows), default=None)
        if bucket is None or any(len(segment.pages) > self._most_pages for segment in segments):
            return super().states(segments)
        static, replay = self._graphs[bucket]
        static.fill(segments)
        replay()
        return self._hidden[:rows]

    def measure(self) -> PassCost:
        """Time whole passes, as they really run. It may run between any two steps."""
        seconds = dict.fromkeys(_MEASURED_ROWS, math.inf)
        for rows in _MEASURED_ROWS * _ROUNDS:
            seconds[rows] = min(seconds[rows], self.time([padding(self._scratch, rows)]))
        # Rows are free up to the end of their bucket, and the first past it pays for the whole of the next.
        steps = {fewer + 1: seconds[more] for fewer, more in pairwise(_MEASURED_ROWS[:-1])}
        return self._cost(steps | seconds)

    def time(self, segments: Sequence[Segment]) -> float:
        """Seconds for a pass that gives every row's logits."""
        self._wait()
        began = time.perf_counter()
        self.run(segments, range(sum(segment.rows for segment in segments)))
        self._wait()
        return time.perf_counter() - began

    def _wait(self) -> None:
        device = self.model.ops.device
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()


def _pass(model: Transformer, cache: KVCache, batch: Batch, hidden: Tensor) -> None:
    """What a graph captures."""
    hidden.copy_(model.embed(batch))
    model.run(hidden, cache.pages, batch)
