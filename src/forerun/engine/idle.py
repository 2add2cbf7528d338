"""Work that uses the machine only while no request does."""

import threading
import time
from dataclasses import dataclass
from typing import Protocol

_GRACE = 0.05  # seconds after a request's end, in which its client may well send the next

# For all the engines of a process, since they share its cores.
_busy: set[threading.Thread] = set()
_last_busy = 0.0


def note_busy(busy: bool) -> None:
    """An engine's thread begins or ends its work on requests."""
    global _last_busy
    _last_busy = time.monotonic()
    (_busy.add if busy else _busy.discard)(threading.current_thread())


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


class IdleTask(Protocol):
    stats: LearningStats

    def run(self, idle: "IdleThread") -> None:
        """It must call `idle.pause` every few hundredths of a second: a request may have to wait that long.

        That call raises `Stopped` once the task must return.
        """


class IdleThread(threading.Thread):
    def __init__(self, task: IdleTask) -> None:
        super().__init__(name="forerun-idle", daemon=True)
        self.task = task
        self._stopping = threading.Event()
        self._paused_seconds = 0.0

    def run(self) -> None:
        self.task.run(self)

    def pause(self, seconds: float = 0.0) -> None:
        """Wait at least this long, and then for as long as any request runs."""
        began = time.monotonic()
        while not self._stopping.wait(seconds):
            # A thread that was busy at a fork never says that it has ended.
            if time.monotonic() > _last_busy + _GRACE and not any(thread.is_alive() for thread in _busy.copy()):
                self._paused_seconds += time.monotonic() - began
                return
            seconds = _GRACE
        raise Stopped

    def clock(self) -> float:
        """Seconds, which stand still in a pause."""
        return time.monotonic() - self._paused_seconds

    def stop(self) -> None:
        self._stopping.set()
        self.join()
