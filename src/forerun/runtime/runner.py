"""Runs passes of a model over its cache."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice, pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forerun.ops.replay import Replayed, Taps
from forerun.ops.transfer import upload
from forerun.ops.types import Batch
from forerun.paging.layout import PAGE_SLOTS, StateSlots
from forerun.runtime.batch import Guess, Segment, build_batch
from forerun.runtime.cache import SCRATCH_PAGES, KVCache
from forerun.runtime.cost import KeyCost, PassCost
from forerun.runtime.model import Model
from forerun.runtime.timing import time_pass, time_passes

_FEW_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12)  # where rows stop being free, so these are timed most
_TIMED_ROWS = (*_FEW_ROWS * 3, 14, 16, 24, 32) * 2
_MEASURED_BYTES = 24 << 20  # of weights in one timing: enough to drown the cost of the call
_WHOLE_PASS_ROWS = (1, 2, 4, 8, 16, 32, 64, 96, 128)  # the graphs' buckets


def filler(pages: Sequence[int], rows: int) -> Segment:
    """Rows that all write to the first slot of `pages`, see nothing else, and have no recurrent state."""
    return Segment(pages, 0, [], [Guess(0, 1)] * rows)


class Scores(NamedTuple):
    logits: Tensor
    hidden: Tensor | None
    """[rows, taps, width], if any were asked for."""


class Start(NamedTuple):
    """Where a pass begins if all its rows have been through the first layers."""

    layers: int
    hidden: Tensor


class Runner:
    def __init__(self, model: Model, cache: KVCache) -> None:
        self.model = model
        self.cache = cache
        self.sample_text: Sequence[int] = range(min(model.spec.vocab_size, max(_TIMED_ROWS)))
        """The tokens of passes that are only timed. With experts, their cost is true only for a real text."""

    def run(
        self,
        segments: Sequence[Segment],
        outputs: Sequence[int],
        taps: Sequence[int] = (),
        tapped: Sequence[int] = (),
        start: Start | None = None,
    ) -> Scores:
        """One pass. It gives the logits of the rows numbered in `outputs`, and the hidden states of those in `tapped`.

        A tap is a count of layers, after which the state is read. Taps ascend, and none is before `start`.
        """
        device = self.model.ops.device
        wanted = Taps(taps, upload(np.array(tapped), device)) if taps and tapped else None
        batch = build_batch(segments, device)
        x, hidden = self._run_from(start, batch, wanted) if start else self.model.run(batch, self.cache.state, wanted)
        if not outputs:
            return Scores(x.new_empty(0, self.model.spec.vocab_size), hidden)
        consecutive = list(outputs) == list(range(outputs[0], outputs[-1] + 1))
        if not consecutive:
            x = x.index_select(0, upload(np.array(outputs), device))
        elif len(outputs) < x.shape[0]:
            x = x[outputs[0] : outputs[-1] + 1]
        return Scores(self.model.logits(x), hidden)

    def run_first(self, segments: Sequence[Segment], layers: int, scratch: bool = False) -> Tensor:
        """Every row's hidden state after the first layers, whose keys and values are stored."""
        state = self.cache.scratch if scratch else self.cache.state
        return self.model.run_first(build_batch(segments, self.model.ops.device), state, layers)

    def warm_up(self, taps: Sequence[int] = ()) -> None:
        """Capture the graphs and compile the kernels that the first request would wait for. The cache must be empty."""
        ops, state = self.model.ops, self.cache.state
        if not ops.graphs:
            return
        for rows in reversed(ops.graphs.buckets):  # the smaller graphs then find their memory in the largest's
            self.run([filler([0], rows)], [0])
            if taps:
                self.run([filler([0], rows)], [], taps, [0])
        for pages in state.pages.values():
            ops.move(pages, [1], [0])
        for kind, states in state.recurrent.items():
            ops.advance(kind, states, StateSlots(0), 0, [0])

    def measure(self) -> PassCost:
        """Time passes in the scratch state, which may happen between any two steps."""
        return self._cost(self._time_passes() if self.model.ops.platform.queues_work else self._time_layers())

    def _time_passes(self) -> dict[int, float]:
        """Where work is queued, launches overlap with it, so only a whole pass shows what one costs."""
        model = self.model

        def run(rows: int) -> None:
            model.logits(model.run(build_batch(self.sample(rows), model.ops.device), self.cache.scratch).output)

        seconds = time_passes(model.ops, run, _WHOLE_PASS_ROWS)
        # Rows are free up to the end of their bucket, and the first past it pays for the whole of the next.
        return {fewer + 1: seconds[more] for fewer, more in pairwise(_WHOLE_PASS_ROWS[:-1])} | seconds

    def _time_layers(self) -> dict[int, float]:
        """Time a few layers at each row count, and scale that to a whole pass."""
        model, spec = self.model, self.model.spec
        count = min(spec.layers, math.ceil(_MEASURED_BYTES * spec.layers / model.layer_bytes()))
        hidden, pass_bytes = self._sample_states(), model.pass_bytes
        timings: dict[int, list[float]] = {rows: [] for rows in _TIMED_ROWS}
        for turn, rows in enumerate(_TIMED_ROWS):
            batch = build_batch(self.sample(rows))
            first = turn * count % (spec.layers - count + 1)  # other layers each time, so that they come from memory
            layers = range(first, first + count)
            x = hidden[:, first].roll(-turn, 0)[:rows]
            seconds = time_pass(model.ops, partial(model.run_layers, x, batch, self.cache.scratch, layers))
            timings[rows].append(seconds * pass_bytes / model.layer_bytes(layers))
        # The faster half: the slower holds interruptions, and the fastest alone is luck.
        return {rows: fmean(sorted(times)[: len(times) // 2]) for rows, times in timings.items()}

    def _run_from(self, start: Start, batch: Batch, taps: Taps | None) -> Replayed:
        (done, x), hidden = start, []
        for layers in sorted({*(taps.layers if taps else ()), self.model.spec.layers}):
            x, done = self.model.run_layers(x, batch, self.cache.state, range(done, layers)).clone(), layers
            if taps and layers in taps.layers:
                hidden.append(x[taps.rows])
        return Replayed(x, torch.stack(hidden, dim=1) if hidden else None)

    def sample(self, rows: int) -> list[Segment]:
        """A pass of this many rows in the scratch state."""
        length = min(SCRATCH_PAGES * PAGE_SLOTS, self.model.spec.context)
        text = list(islice(cycle(self.sample_text), rows))
        texts = (text[start : start + length] for start in range(0, rows, length))
        return [Segment(range(SCRATCH_PAGES), 0, tokens, state=StateSlots(0)) for tokens in texts]

    def _sample_states(self) -> Tensor:
        """[rows, layers, width]: inputs for each layer. Only routing depends on them, so only experts get real ones."""
        spec, rows = self.model.spec, max(_TIMED_ROWS)
        if not spec.has_experts:
            return torch.ones(rows, 1, spec.tap_width).expand(-1, spec.layers, -1)
        taps = Taps(range(spec.layers), torch.arange(rows))
        hidden = self.model.run(build_batch(self.sample(rows)), self.cache.scratch, taps).hidden
        assert hidden is not None
        return hidden

    def _cost(self, seconds: dict[int, float]) -> PassCost:
        model, spec = self.model, self.model.spec

        def keys(window: int | None) -> KeyCost:
            read, used = spec.attention_cost(self.cache.dtype, sliding=window is not None)
            return KeyCost(read / model.pass_bytes, used / spec.pass_flops, window)

        return PassCost(seconds, [keys(None), keys(spec.window)] if spec.window else [keys(None)])
