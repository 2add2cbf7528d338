"""Captures passes as CUDA graphs: launching a pass's kernels one by one takes longer than running them."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from forerun.collection import no_collection
from forerun.ops.replay import Replayed, Taps
from forerun.ops.transfer import upload
from forerun.ops.types import Batch
from forerun.runtime.batch import Guess, Segment, lay_out
from forerun.runtime.cache import Cache
from forerun.runtime.model import Model
from forerun.step import CacheSizes, StateSlots

logger = logging.getLogger(__name__)

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
"""The row counts that get a graph. A pass is padded to the next, or runs eagerly if it is larger than all."""

PADDING_PAGES = 4
"""Enough for a timed text that is as long as the largest tree."""

_COLUMNS = 5  # of a batch: tokens, positions, slots, prefixes and masks
_SLOTS = len(StateSlots._fields)

Work = Callable[[], None]
Recorder = Callable[[Work], Work]
"""Given work that has run once and depends only on the contents of device memory, returns a quicker way to do it."""


class GraphRecorder:
    """Its graphs share their working memory, so they must not run at once, and each must copy its result out."""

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
        filled = [segment for segment in (*segments, spare) if segment.rows]
        numbers, sizes = lay_out(filled)
        before_states, before_tables = sum(sizes[: _COLUMNS + 1]), sum(sizes[: _COLUMNS + 2])
        empty, device = self._rows - len(filled), self._buffer.device
        starts, states = np.full(empty, self._rows, np.int64), np.full(_SLOTS * empty, -1, np.int64)
        padded = [numbers[:before_states], starts, numbers[before_states:before_tables], states]
        self._buffer.copy_(upload(np.concatenate(padded), device))
        tables = numbers[before_tables:].reshape(-1, len(filled), sizes[-1] // len(filled))
        self._tables[:, : len(filled), : tables.shape[2]].copy_(upload(tables, device))


class Graphs:
    """A model's passes, captured for each bucket of rows. The ranks of a split model must all make the same calls."""

    def __init__(
        self, model: Model, cache: Cache, record: Recorder, most_pages: int, buckets: Sequence[int], taps: Sequence[int]
    ) -> None:
        """Each graph keeps the hidden states at `taps` for all its rows. If a capture fails, there are no graphs."""
        device, width = model.ops.device, model.spec.hidden_size
        self._most_pages = most_pages
        self._taps = list(taps)
        self._graphs: dict[int, tuple[StaticBatch, Work]] = {}
        self._hidden = torch.empty(max(buckets), width, dtype=torch.float32, device=device)
        self._tapped = self._hidden.new_empty(max(buckets), len(taps), width)
        tables = torch.zeros(2, max(buckets), most_pages, dtype=torch.int64, device=device)
        for rows in sorted(buckets, reverse=True):  # the smaller ones then find their memory in the largest's
            static = StaticBatch(rows, tables, partial(padding, cache.sizes))
            static.fill([])
            every_row = Taps(taps, torch.arange(rows, device=device))
            work = partial(_pass, model, cache, static.batch, every_row, self._hidden[:rows], self._tapped[:rows])
            work()  # compiles and loads the kernels, which a capture does not allow
            replay = _captured(record, work, model)
            if replay is None:
                self._graphs.clear()
                break
            self._graphs[rows] = static, replay
        self._buckets = sorted(self._graphs)

    def __bool__(self) -> bool:
        return bool(self._graphs)

    def cover(self, segments: Sequence[Segment], taps: Taps | None) -> bool:
        if not self._graphs or (taps and not set(self._taps).issuperset(taps.layers)):
            return False
        rows, pages = sum(each.rows for each in segments), max(len(each.pages) for each in segments)
        return rows <= self._buckets[-1] and pages <= self._most_pages

    def replay(self, segments: Sequence[Segment], taps: Taps | None = None) -> Replayed:
        """A pass that they `cover`. The next one overwrites the result."""
        rows = sum(segment.rows for segment in segments)
        static, replay = self._graphs[self._buckets[bisect_left(self._buckets, rows)]]
        static.fill(segments)
        replay()
        hidden = self._tapped[taps.rows] if taps else None
        if taps and hidden is not None and len(taps.layers) < len(self._taps):
            hidden = torch.stack([hidden[:, self._taps.index(layers)] for layers in taps.layers], dim=1)
        return Replayed(self._hidden[:rows], hidden)


def _captured(record: Recorder, work: Work, model: Model) -> Work | None:
    """None if it failed on any rank, since NCCL needs an exchange to be in a graph on all of them or on none."""
    replay, fault = None, "on another rank"
    try:
        replay = record(work)
    except RuntimeError as error:
        fault = f"({str(error).strip().splitlines()[0]})"
    if model.add_up:
        failures = torch.zeros(1, 1, device=model.ops.device)
        model.add_up(torch.full_like(failures, replay is None), failures)
        replay = None if failures.item() else replay
    if replay is None and not model.spec.rank.index:
        logger.warning("Capturing a CUDA graph failed %s. Passes run without: more slowly, with the same text.", fault)
    return replay


def _pass(model: Model, cache: Cache, batch: Batch, taps: Taps, hidden: Tensor, tapped: Tensor) -> None:
    """What a graph captures."""
    output, states = model.run_own(batch, cache.state, taps)
    hidden.copy_(output)
    if states is not None:
        tapped.copy_(states)
