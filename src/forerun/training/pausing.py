"""The target for passes that give way to requests."""

import time

import torch
from torch import Tensor

from forerun.engine import idle
from forerun.ops.base import Frame
from forerun.ops.replay import Replay
from forerun.runtime.model import Model
from forerun.training.frozen_target import Pause

_CPU_PRODUCT = 1.7e9  # multiplications between two pauses: a few hundredths of a second on two cores
_GPU_PRODUCT = 1e12
_LEAST_ROWS = 8
_MOST_LOGIT_ROWS = 32


class IdleClock:
    def __init__(self, pause: idle.Pause) -> None:
        self._pause = pause
        self._paused_seconds = 0.0

    def pause(self, seconds: float = 0.0) -> None:
        began = time.monotonic()
        self._pause(seconds)
        self._paused_seconds += time.monotonic() - began

    def clock(self) -> float:
        """Seconds, which stand still in a pause."""
        return time.monotonic() - self._paused_seconds


class PausingModel(Model):
    """Shares the weights of a model. It pauses before each operation, and a paused pass loses nothing."""

    def __init__(self, model: Model, pause: Pause) -> None:
        super().__init__(model.spec, model.ops, model.parameters)
        self._body = _PausingReplay(model, pause)
        self.pause = pause

    @property
    def most_rows(self) -> int:
        """Of a pass in which no operation takes too long."""
        return self._rows_for(max(matrix.size * share for matrix, share in self.spec.body.multiplied()))

    def logits(self, x: Tensor) -> Tensor:
        pieces = []
        for piece in x.split(min(self._rows_for(self.spec.output.size), _MOST_LOGIT_ROWS)):
            self.pause()
            pieces.append(super().logits(piece))
        logits = torch.cat(pieces)
        self.pause()
        return logits

    def _rows_for(self, weights: float) -> int:
        return max(int((_CPU_PRODUCT if self.ops.device.type == "cpu" else _GPU_PRODUCT) / weights), _LEAST_ROWS)


class _PausingReplay(Replay):
    def __init__(self, model: Model, pause: Pause) -> None:
        super().__init__(model.ops.with_graphs(None), model.spec.body, model.parameters)
        self._pause = pause

    def _run(self, frame: Frame, first: int, end: int) -> None:
        for place in range(first, end):
            self._pause()
            frame.run(place, place + 1)
