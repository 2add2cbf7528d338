"""Runs passes of a model over its cache."""

import math
import time
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from torch import Tensor

from forerun.ops.transfer import upload
from forerun.runtime.batch import Segment, build_batch
from forerun.runtime.cache import KVCache
from forerun.runtime.cost import PassCost
from forerun.runtime.transformer import Transformer
from forerun.step import PAGE_SLOTS

_FEW_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12)  # where rows stop being free, so these are timed most
_TIMED_ROWS = (*_FEW_ROWS * 3, 14, 16, 24, 32) * 2
_MEASURED_BYTES = 24 << 20  # of weights in one timing: enough to drown the cost of the call


class Runner:
    def __init__(self, model: Transformer, cache: KVCache) -> None:
        self.model = model
        self.cache = cache

    def run(self, segments: Sequence[Segment], outputs: Sequence[int]) -> Tensor:
        """One pass. Returns the logits of the rows numbered in `outputs`."""
        x = self.states(segments)
        if not outputs:
            return x.new_empty(0, self.model.spec.vocab_size)
        if list(outputs) == list(range(outputs[0], outputs[-1] + 1)):
            return self.model.logits(x[outputs[0] : outputs[-1] + 1])
        return self.model.logits(x[upload(np.array(outputs), x.device)])

    def states(self, segments: Sequence[Segment]) -> Tensor:
        """Every row's hidden state after the last layer."""
        batch = build_batch(segments, self.model.ops.device)
        x = self.model.embed(batch)
        self.model.run(x, self.cache.pages, batch)
        return x

    def run_tapped(
        self, segments: Sequence[Segment], outputs: Sequence[int], taps: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """The logits that `run` gives, and the same rows' hidden states [outputs, taps, width].

        A tap is a count of layers, after which the state is read. Taps ascend, and the last is all the layers.
        """
        batch = build_batch(segments, self.model.ops.device)
        x = self.model.embed(batch)
        hidden = x.new_empty(len(outputs), len(taps), x.shape[1])
        rows = upload(np.array(outputs, np.int64), x.device)
        for place, layers in enumerate(map(range, [0, *taps], taps)):
            self.model.run(x, self.cache.pages, batch, layers)
            hidden[:, place] = x[rows]
        return self.model.logits(x[rows]) if outputs else x.new_empty(0, self.model.spec.vocab_size), hidden

    def measure(self) -> PassCost:
        """Time a few layers at each row count, and scale that to a whole pass. It may run between any two steps."""
        model, spec = self.model, self.model.spec
        block_bytes = (model.pass_bytes - model.output.nbytes) / spec.layers
        count = min(spec.layers, math.ceil(_MEASURED_BYTES / block_bytes))
        share = count * block_bytes / model.pass_bytes
        timings: dict[int, list[float]] = {rows: [] for rows in _TIMED_ROWS}
        length = min(PAGE_SLOTS, spec.context)
        for turn, rows in enumerate(_TIMED_ROWS):
            batch = build_batch([Segment([0], 0, [0] * min(length, left)) for left in range(rows, 0, -length)])
            x = model.embed(batch)
            first = turn * count % (spec.layers - count + 1)  # other layers each time, so that they come from memory
            began = time.perf_counter()
            model.run(x, self.cache.scratch, batch, range(first, first + count))
            timings[rows].append((time.perf_counter() - began) / share)
        # The faster half: the slower holds interruptions, and the fastest alone is luck.
        return self._cost({rows: fmean(sorted(times)[: len(times) // 2]) for rows, times in timings.items()})

    def _cost(self, seconds: dict[int, float]) -> PassCost:
        model, spec = self.model, self.model.spec
        return PassCost(
            seconds,
            key_bytes=self.cache.page_bytes / PAGE_SLOTS / model.pass_bytes,
            key_flops=spec.attention_flops / spec.pass_flops,
        )
