"""Runs passes on a GPU, as CUDA graphs: launching a pass's kernels one by one takes longer than running them."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice, pairwise

import numpy as np
import torch
from torch import Tensor

from forerun.collection import no_collection
from forerun.ops.replay import Replayed, Taps
from forerun.ops.transfer import upload
from forerun.ops.types import Batch
from forerun.runtime.batch import Guess, Segment, build_batch, lay_out
from forerun.runtime.cache import Cache
from forerun.runtime.cost import PassCost
from forerun.runtime.model import Model
from forerun.runtime.runner import Runner
from forerun.step import PAGE_SLOTS, CacheSizes, StateSlots

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
"""The row counts that get a graph. A pass is padded to the next, or runs eagerly if it is larger than all."""

PADDING_PAGES = 4
"""Enough for a timed text that is as long as the largest tree."""

_MEASURED_ROWS = (1, 2, 4, 8, 16, 32, 64, 96, 128)
_ROUNDS = 3
_COLUMNS = 5  # of a batch: tokens, positions, slots, prefixes and masks
_SLOTS = len(StateSlots._fields)
_BORROWED = StateSlots(0)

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
            # Freeing the graph of an engine that was closed would spoil a capture.
            with no_collection(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                work()
        return graph.replay


def padding(sizes: CacheSizes, rows: int) -> Segment:
    """Rows that all write to the first slot of the page past each pool, see nothing else, and have no state."""
    return Segment([sizes.pages], 0, [], [Guess(0, 1)] * rows, [sizes.window_pages] if sizes.window else None)


class StaticBatch:
    """A batch of a fixed size at a fixed address. It has as many sequences as rows, the last ones empty."""

    def __init__(self, rows: int, tables: Tensor, pad: Callable[[int], Segment]) -> None:
        """`tables` is [2, at least `rows`, most pages]."""
        self._rows = rows
        self._pad = pad
        self._tables = tables
        self._buffer = tables.new_zeros((_COLUMNS + 1 + _SLOTS) * rows + 1)
        *columns, starts, states = self._buffer.split([rows] * _COLUMNS + [rows + 1, _SLOTS * rows])
        tokens, positions, slots, prefixes, masks = columns
        page_table, window_table = tables[:, :rows]
        states = states.view(rows, _SLOTS)
        self.batch = Batch(tokens, positions, slots, prefixes, masks, starts, page_table, window_table, states)

    def fill(self, segments: Sequence[Segment]) -> None:
        """What earlier passes left in the rest of the page tables is never read."""
        spare = self._pad(self._rows - sum(segment.rows for segment in segments))
        columns, starts, tables, states = lay_out([segment for segment in (*segments, spare) if segment.rows])
        empty = self._rows - len(states)
        rest = [starts, np.full(empty, self._rows, np.int64), states.ravel(), np.full(_SLOTS * empty, -1, np.int64)]
        device = self._buffer.device
        self._buffer.copy_(upload(np.concatenate([columns.ravel(), *rest]), device))
        self._tables[:, : len(states), : tables.shape[2]].copy_(upload(tables, device))


class GraphRunner(Runner):
    """The cache needs pages of padding, for padding and for timing. It never waits for the device but to time it.

    The output layer is launched while the graph runs, for just the rows that need it.
    """

    def __init__(
        self,
        model: Model,
        cache: Cache,
        record: Recorder | None,
        most_pages: int = 1,
        buckets: Sequence[int] = BUCKETS,
        taps: Sequence[int] = (),
    ) -> None:
        """Without `record`, every pass runs eagerly. So does one with a sequence of more than `most_pages`.

        Each graph keeps the hidden states at `taps` for all its rows. A pass that wants others runs eagerly too.
        """
        super().__init__(model, cache)
        self._most_pages = most_pages
        self._taps = list(taps)
        self._graphs: dict[int, tuple[StaticBatch, Work]] = {}
        if record is None:
            return
        device = model.ops.device
        self._hidden = torch.empty(max(buckets), model.spec.hidden_size, dtype=torch.float32, device=device)
        self._tapped = self._hidden.new_empty(max(buckets), len(taps), model.spec.hidden_size)
        tables = torch.zeros(2, max(buckets), most_pages, dtype=torch.int64, device=device)
        for rows in sorted(buckets, reverse=True):  # the smaller ones then find their memory in the largest's
            static = StaticBatch(rows, tables, partial(padding, cache.sizes))
            static.fill([])
            every_row = Taps(taps, torch.arange(rows, device=device))
            work = partial(_pass, model, cache, static.batch, every_row, self._hidden[:rows], self._tapped[:rows])
            self._graphs[rows] = static, record(work)
        # The kernels that stay outside the graphs compile now too, and not in the first request.
        self.run([padding(cache.sizes, 1)], [0])
        for pages in cache.state.pages.values():
            last = (pages.keys.shape[1] - 1) * PAGE_SLOTS
            model.ops.move(pages, [last + 1], [last])
        for kind, states in cache.state.recurrent.items():
            model.ops.advance(kind, states, _BORROWED, 0, [0])  # no sequence has the slot yet

    def _states(self, segments: Sequence[Segment], taps: Taps | None) -> Replayed:
        """The next pass may overwrite the result."""
        rows = sum(segment.rows for segment in segments)
        bucket = min((bucket for bucket in self._graphs if bucket >= rows), default=None)
        other_taps = taps and list(taps.layers) != self._taps
        if other_taps or bucket is None or any(len(segment.pages) > self._most_pages for segment in segments):
            return super()._states(segments, taps)
        static, replay = self._graphs[bucket]
        static.fill(segments)
        replay()
        return Replayed(self._hidden[:rows], self._tapped[taps.rows] if taps else None)

    def measure(self) -> PassCost:
        """Time whole passes, as they really run. It may run between any two steps."""
        seconds = dict.fromkeys(_MEASURED_ROWS, math.inf)
        for rows in _MEASURED_ROWS * _ROUNDS:
            seconds[rows] = min(seconds[rows], self._time_sample(rows))
        # Rows are free up to the end of their bucket, and the first past it pays for the whole of the next.
        steps = {fewer + 1: seconds[more] for fewer, more in pairwise(_MEASURED_ROWS[:-1])}
        return self._cost(steps | seconds)

    def time(self, segments: Sequence[Segment]) -> float:
        """Seconds for a pass that gives every row's logits."""
        return self._seconds(lambda: self.run(segments, range(sum(segment.rows for segment in segments))))

    def _time_sample(self, rows: int) -> float:
        if self._graphs:
            with self._borrowed_slot():
                return self.time(self._timed_texts(rows))
        # A split model has no graphs. It must not borrow a slot, which only this rank would put back.
        model, segments = self.model, self.sample(rows)
        return self._seconds(
            lambda: model.logits(model.run(build_batch(segments, model.ops.device), self.cache.scratch).output)
        )

    def _seconds(self, work: Callable[[], object]) -> float:
        self._wait()
        began = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - began

    def _timed_texts(self, rows: int) -> list[Segment]:
        """Real text, so that its rows choose experts and update a state as a request's do."""
        sizes, count = self.cache.sizes, min(self.cache.padding, self._most_pages)
        pages, window_pages = (range(first, first + count) for first in (sizes.pages, sizes.window_pages))
        text, length = list(islice(cycle(self.sample_text), rows)), min(count * PAGE_SLOTS, self.model.spec.context)
        texts = (text[start : start + length] for start in range(0, rows, length))
        return [Segment(pages, 0, tokens, (), window_pages if sizes.window else None, _BORROWED) for tokens in texts]

    @contextmanager
    def _borrowed_slot(self) -> Iterator[None]:
        """A graph can only reach the cache's own slots, so one sequence's state is put aside for a while."""
        slots = [states.committed[:, _BORROWED.own] for states in self.cache.state.recurrent.values()]
        kept = [slot.clone() for slot in slots]
        try:
            yield
        finally:
            for slot, state in zip(slots, kept, strict=True):
                slot.copy_(state)

    def _wait(self) -> None:
        device = self.model.ops.device
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()


def _pass(model: Model, cache: Cache, batch: Batch, taps: Taps, hidden: Tensor, tapped: Tensor) -> None:
    """What a graph captures."""
    output, states = model.run(batch, cache.state, taps)
    hidden.copy_(output)
    if states is not None:
        tapped.copy_(states)
