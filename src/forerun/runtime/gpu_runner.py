"""Runs and times passes on a GPU."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice, pairwise

import torch

from forerun.ops.replay import Replayed, Taps
from forerun.runtime.batch import Segment, build_batch
from forerun.runtime.cache import Cache
from forerun.runtime.cost import PassCost
from forerun.runtime.graphs import BUCKETS, Graphs, Recorder, padding
from forerun.runtime.model import Model
from forerun.runtime.runner import Runner
from forerun.step import PAGE_SLOTS, StateSlots

_MEASURED_ROWS = (1, 2, 4, 8, 16, 32, 64, 96, 128)
_ROUNDS = 3
_BORROWED = StateSlots(0)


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
        """Without `record`, every pass runs eagerly.

        So does one with a sequence of more than `most_pages`, or that wants hidden states other than those at `taps`.
        """
        super().__init__(model, cache)
        self._most_pages = most_pages
        self._graphs = self._capture(record, buckets, taps) if record else None
        if not self._graphs:
            return
        # The kernels that stay outside the graphs compile now too, and not in the first request.
        self.run([padding(cache.sizes, 1)], [0])
        for pages in cache.state.pages.values():
            last = (pages.keys.shape[1] - 1) * PAGE_SLOTS
            model.ops.move(pages, [last + 1], [last])
        for kind, states in cache.state.recurrent.items():
            model.ops.advance(kind, states, _BORROWED, 0, [0])  # no sequence has the slot yet

    def _capture(self, record: Recorder, buckets: Sequence[int], taps: Sequence[int]) -> Graphs:
        return Graphs(self.model, self.cache, record, self._most_pages, buckets, taps)

    def _replay(self, graphs: Graphs, segments: Sequence[Segment], taps: Taps | None) -> Replayed:
        return graphs.replay(segments, taps)

    def _states(self, segments: Sequence[Segment], taps: Taps | None) -> Replayed:
        if self._graphs and self._graphs.cover(segments, taps):
            return self._replay(self._graphs, segments, taps)
        return super()._states(segments, taps)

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
        if self._graphs and not (self.trees_begin_midway and rows > 1):
            with self._borrowed_slot():
                return self.time(self._timed_texts(rows))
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
        slot = None if self.model.add_up else _BORROWED  # the other ranks would not put a borrowed one back
        return [Segment(pages, 0, tokens, (), window_pages if sizes.window else None, slot) for tokens in texts]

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
