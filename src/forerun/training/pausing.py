"""How training shares a thread with requests: it pauses often, and the engine serves inside those pauses."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

from torch import Tensor

from forerun.engine.idle import Pause, Stopped
from forerun.ops.base import Frame
from forerun.ops.replay import Replay
from forerun.ops.torch_threads import restoring_torch_threads
from forerun.runtime.model import Model

_Result = TypeVar("_Result")

_SLICE_SECONDS = 0.03  # what one operation between two pauses may take: a third of what a request may wait
_POLL_SECONDS = 0.002  # between looks for a request, while another thread works
_LEAST_ROWS = 8  # fewer would take as long, since the weights have to be read anyway
_MOST_LOGIT_ROWS = 32


class Pauser:
    """Training calls this every few hundredths of a second. The base class never waits, for `forerun train`."""

    def __call__(self, seconds: float = 0.0) -> None:
        """Returns after at least `seconds`, once no request needs the machine."""

    def clock(self) -> float:
        """Seconds, not counting those spent in pauses."""
        return time.monotonic()

    def during(self, work: Callable[[], _Result]) -> _Result:
        """Do work that cannot pause, such as writing a file. It must not use the target or its back end."""
        return work()


NO_PAUSE = Pauser()


class ServingPauser(Pauser):
    """On an engine's thread. A call raises `Stopped` once the engine is closing."""

    def __init__(self, serve: Pause) -> None:
        self._serve = serve
        self._paused_seconds = 0.0
        self._is_stopped = False

    def __call__(self, seconds: float = 0.0) -> None:
        if self._is_stopped:
            raise Stopped
        began = time.monotonic()
        try:
            with restoring_torch_threads():  # a pass makes PyTorch serial
                self._serve(seconds)
        except Stopped:
            self._is_stopped = True
            raise
        self._paused_seconds += time.monotonic() - began

    def clock(self) -> float:
        return time.monotonic() - self._paused_seconds

    def during(self, work: Callable[[], _Result]) -> _Result:
        """Another thread does the work while this one serves. It is finished even if the engine closes."""
        with ThreadPoolExecutor(1, "forerun-learning") as pool, suppress(Stopped):
            try:
                future = pool.submit(work)
            except RuntimeError:  # The main thread has ended. Others may still be sending requests.
                return work()
            while wait([future], _POLL_SECONDS).not_done:
                self()
        return future.result()


class PausingModel(Model):
    """Shares the weights of a model. It pauses before each operation, and a paused pass loses nothing."""

    def __init__(self, model: Model, pause: Pauser) -> None:
        super().__init__(model.spec, model.ops.with_graphs(None), model.parameters)
        self._body = _PausingReplay(self, pause)
        self.pause = pause

    @property
    def most_rows(self) -> int:
        """The most rows that a pass may have, so that no operation keeps a request waiting for long."""
        return self._rows_for(max(matrix.size * share for matrix, share in self.spec.body.multiplied()))

    def logits(self, x: Tensor) -> Tensor:
        logits = x.new_empty(len(x), self.spec.vocab_size)
        rows = min(self._rows_for(self.spec.output.size), _MOST_LOGIT_ROWS)
        for start in range(0, len(x), rows):
            self.pause()
            logits[start : start + rows] = super().logits(x[start : start + rows])
        self.pause()
        return logits

    def _rows_for(self, weights: float) -> int:
        return max(int(_SLICE_SECONDS * self.ops.platform.multiplications / weights), _LEAST_ROWS)


class _PausingReplay(Replay):
    def __init__(self, model: Model, pause: Pauser) -> None:
        super().__init__(model.ops, model.spec.body, model.parameters)
        self._pause = pause

    def _run(self, frame: Frame, first: int, end: int) -> None:
        for place in range(first, end):
            self._pause()
            frame.run(place, place + 1)
