"""Captures passes as CUDA graphs: launching a pass's kernels one by one takes longer than running them."""

import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from forerun.collection import no_collection
from forerun.ops.base import AddUp, Graphs, Pass, Results
from forerun.ops.state import State
from forerun.ops.transfer import upload
from forerun.ops.types import Batch
from forerun.paging.layout import StateSlots

logger = logging.getLogger(__name__)

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
"""The row counts that get a graph. A pass is padded to the next, or runs eagerly if it is larger than all."""

_MOST_OUTPUT_BYTES = 64 << 20  # each graph keeps its results for good, and many rows of logits would be far more
_PADDING_ROW = (0, 0, 0, 0, 1)  # token, position, slot, prefix and mask: it sees only itself
_STATE_FIELDS = len(StateSlots._fields)

Work = Callable[[], None]
Recorder = Callable[[Work], Work]
"""Given work that has run once and depends only on the contents of device memory, returns a quicker way to do it."""


class GraphRecorder:
    """Its graphs share one pool of memory, so each one's results must be copied out before another runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        # A capture that fails does not go back to the stream that it came from.
        with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.current_stream(self._device)):
            graph = torch.cuda.CUDAGraph()
            # "thread_local" lets other engines of this process go on using the GPU meanwhile.
            # Freeing the graph of an engine that was closed would spoil a capture.
            with no_collection(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                work()
        return graph.replay


class _StaticBatch:
    """A batch of a fixed size at a fixed address. It has as many sequences as rows, the last ones empty."""

    def __init__(self, rows: int, tables: Tensor) -> None:
        """`tables` is [2, at least `rows`, most pages]."""
        sizes = [rows] * len(_PADDING_ROW) + [rows + 1, _STATE_FIELDS * rows]
        self._tables = tables
        self._buffer = tables.new_zeros(sum(sizes))
        tokens, positions, slots, prefixes, masks, starts, states = self._buffer.split(sizes)
        page_table, window_table = tables[:, :rows]
        states = states.view(rows, _STATE_FIELDS)
        self.batch = Batch(tokens, positions, slots, prefixes, masks, starts, page_table, window_table, states)

    def fill(self, batch: Batch, spare_pages: Sequence[int]) -> None:
        """The rows that are left over form one more sequence, which has no state and lies in the spare pages.

        What earlier passes left in the rest of the page tables is never read.
        """
        *columns, starts, page_table, window_table, states = batch.arrays()
        rows, (sequences, width), device = self.batch.rows, page_table.shape, self._buffer.device
        fields = []
        for column, padding in zip(columns, _PADDING_ROW, strict=True):
            fields += [column, np.full(rows - batch.rows, padding)]
        fields += [starts, np.full(rows - sequences, rows), states.ravel()]
        fields.append(np.full(_STATE_FIELDS * (rows - sequences), -1))
        self._buffer.copy_(upload(np.concatenate(fields), device))
        tables = np.empty((2, sequences + 1, width), np.int64)
        tables[:, :-1], tables[:, -1] = (page_table, window_table), np.array(spare_pages)[:, None]
        self._tables[:, : sequences + 1, :width].copy_(upload(tables, device))


class _Graph:
    """One pass over a fixed number of rows, with the tensors that it reads and writes."""

    def __init__(self, rows: int, inputs: Sequence[Tensor]) -> None:
        self.inputs = [each.new_zeros(rows, each.shape[1]) for each in inputs]
        self.results: Results = []
        self.replay: Work | None = None

    def launch(self, work: Pass, batch: Batch | None, state: State) -> None:
        self.results = work.launch(self.inputs, batch, state)


class CudaGraphs(Graphs):
    """The first pass of a kind runs eagerly on the static tensors, which compiles its kernels, and is then captured."""

    def __init__(self, device: torch.device, record: Recorder, buckets: Sequence[int], most_pages: int) -> None:
        self.buckets = sorted(buckets)
        self._device = device
        self._record = record
        self._most_pages = most_pages
        tables = torch.zeros(2, max(buckets) + 1, most_pages, dtype=torch.int64, device=device)
        self._batches = {rows: _StaticBatch(rows, tables) for rows in buckets}
        self._graphs: weakref.WeakKeyDictionary[object, dict[Hashable, _Graph]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()  # all graphs share the static batches and the recorder's memory

    def run(self, owner: object, work: Pass, inputs: Sequence[Tensor], batch: Batch | None, state: State) -> Results:
        rows = len(inputs[0]) if batch is None else batch.rows
        bucket = next((size for size in self.buckets if size >= rows), 0)
        spare_pages = _spare_pages(state)
        if self.fault or not (rows and spare_pages and self._fits(work, bucket, batch)):
            return work.launch(inputs, batch, state)
        # A graph holds the addresses of its state, whose owner may wrap the same tensors in a new `State` each time.
        key = work.key, bucket, *map(weakref.ref, (*state.pages.values(), *state.recurrent.values()))
        with self._lock:
            graphs, static = self._graphs.setdefault(owner, {}), self._batches[bucket]
            graph = graphs.get(key) or _Graph(bucket, inputs)
            for fixed, given in zip(graph.inputs, inputs, strict=True):
                fixed[:rows] = given
            if batch is not None:
                static.fill(batch, spare_pages)
            if graph.replay:
                graph.replay()
                return [result[:rows].clone() for result in graph.results]
            launch = partial(graph.launch, work, None if batch is None else static.batch, state)
            launch()
            results = [result[:rows].clone() for result in graph.results]
            graph.replay, graphs[key] = self._capture(launch, work.add_up), graph
            return results

    def _fits(self, work: Pass, bucket: int, batch: Batch | None) -> bool:
        if not bucket or bucket * work.row_bytes > _MOST_OUTPUT_BYTES:
            return False
        if batch is None:
            return True
        sequences, pages = batch.table_shape
        return sequences + (batch.rows < bucket) <= bucket and pages <= self._most_pages

    def _capture(self, launch: Work, add_up: AddUp | None) -> Work | None:
        """A failure on any rank ends all graphs, since NCCL needs an exchange to be in a graph on all ranks or none."""
        replay = None
        try:
            replay = self._record(launch)
        except RuntimeError as error:
            self.fault = str(error).strip().splitlines()[0]
        if add_up:
            failures = torch.zeros(1, 1, device=self._device)
            add_up(torch.full_like(failures, replay is None), failures)
            self.fault = self.fault or ("on another rank" if failures.item() else None)
        if self.fault:
            message = "Capturing a CUDA graph failed (%s). Passes run without: more slowly, with the same text."
            logger.warning(message, self.fault)
        return replay


def _spare_pages(state: State) -> list[int] | None:
    """Where padding writes in the page table and in the window table. None unless all pools of a table agree."""
    spare = []
    for sliding in (False, True):
        page, *others = {pages.spare for kind, pages in state.pages.items() if bool(kind.window) == sliding} or {0}
        if page is None or others:
            return None
        spare.append(page)
    return spare
