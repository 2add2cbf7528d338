"""Work, such as learning, that uses the machine only while no request does."""

import threading
import time
from dataclasses import dataclass
from typing import Protocol

_GRACE = 0.05
"""Seconds for which idle work holds back after any sign of a request. In that time a request that has arrived is
tokenized and queued, and a client that has had its answer may well send the next."""

# For all the engines of a process, since they share its cores.
_busy: set[threading.Thread] = set()
_last_sign = 0.0


def note_request() -> None:
    """Hold idle work back for a moment, so that whoever is preparing a request has the cores and the interpreter."""
    global _last_sign
    _last_sign = time.monotonic()


def note_busy(busy: bool) -> None:
    """The calling thread begins or ends its steps. Idle work holds back all that time."""
    note_request()
    (_busy.add if busy else _busy.discard)(threading.current_thread())


def seconds_until_idle() -> float:
    """How long idle work must hold back before it asks again. Not above zero if it may run now."""
    if any(thread.is_alive() for thread in _busy.copy()):  # A thread that was busy at a fork never says that it ended.
        return _GRACE
    return _last_sign + _GRACE - time.monotonic()


@dataclass(frozen=True)
class LearningStats:
    active: bool = True
    own_tokens: int = 0
    """Of the target's own text, earlier runs included."""
    request_tokens: int = 0
    """Taken from requests since the start."""
    swaps: int = 0
    """How often a better head has replaced the one in use."""
    first_guess: float | None = None
    """The share of held-out tokens for which the last head that was swapped in guessed right at once."""


class Stopped(BaseException):
    """The engine is closing. Like Ctrl-C, it is no failure of the task's."""


class Pause(Protocol):
    def __call__(self, seconds: float = 0.0) -> None:
        """Serve requests for at least this long, and until none is left. Raises `Stopped` once the task must return."""


class IdleTask(Protocol):
    """It runs on the engine's thread, so between its pauses it may change the worker, and needs no lock."""

    stats: LearningStats

    def run(self, pause: Pause) -> None:
        """Called once. It must `pause` every few hundredths of a second, since a request waits until it does."""
