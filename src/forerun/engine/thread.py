"""Runs an `EngineCore` on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from forerun.collection import no_collection
from forerun.engine.core import EngineCore, EngineStats
from forerun.engine.idle import IdleTask, Stopped, note_busy, seconds_until_idle
from forerun.engine.request import Request
from forerun.errors import GenerationError

logger = logging.getLogger("forerun.engine")


class EngineThread:
    """Other threads reach the core through an inbox of commands, which this one reads between steps."""

    def __init__(self, core: EngineCore, idle_task: IdleTask | None) -> None:
        self.failure: str | None = None
        self._core = core
        self._idle_task = idle_task
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._posting = threading.Lock()  # So that nothing enters the inbox after it was read for the last time.
        self._open = True
        self._samples_posted = self._samples_taken = 0
        # A daemon, because Python waits for other threads before it runs the exit handler that stops this one.
        self._thread = threading.Thread(target=self._run, name="forerun-engine", daemon=True)
        self._thread.start()

    def add(self, requests: Sequence[Request]) -> None:
        def add() -> None:
            for request in requests:
                self._core.add(request)
                self._samples_taken += len(request.admissions)

        self._post(add, samples=sum(len(request.admissions) for request in requests))

    def abort(self, request: Request) -> None:
        if self._open:  # Without the lock, since a generator that is collected as garbage may abort at any moment.
            self._inbox.put(partial(self._core.abort, request))

    def reset_prefix_cache(self) -> None:
        done: Future[None] = Future()

        def reset() -> None:
            try:
                self._core.reset_prefix_cache()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        if threading.current_thread() is self._thread:
            reset()
        else:
            self._post(reset)
        done.result()

    def stats(self) -> EngineStats:
        stats = self._core.stats()
        learning = self._idle_task.stats if self._idle_task else None
        return replace(stats, waiting=stats.waiting + self._samples_posted - self._samples_taken, learning=learning)

    def stop(self, wait: bool) -> None:
        """Abort what is open and free the models, after the step that is under way."""
        self._inbox.put(self._refuse_more)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, command: Callable[[], None], samples: int = 0) -> None:
        if self._open and not self._thread.is_alive():
            raise GenerationError("An LLM does not survive a fork. Create it in the process that uses it.")
        with self._posting:
            if not self._open:
                raise GenerationError(self.failure or "This LLM is closed. Create a new one.")
            self._samples_posted += samples
            self._inbox.put(command)

    def _run(self) -> None:
        try:
            if self._idle_task:
                self._idle_task.run(self._pause)
            while True:
                self._serve(timeout=None)
        except Stopped:
            pass
        except BaseException as error:
            self._fail(error)
            self._end_requests()
        finally:
            self._core.close()

    def _pause(self, seconds: float = 0.0) -> None:
        """The idle task's `Pause`."""
        end = time.monotonic() + seconds
        self._serve(timeout=0)
        while (wait := max(end - time.monotonic(), seconds_until_idle())) > 0:
            self._serve(timeout=wait)

    def _serve(self, timeout: float | None) -> None:
        """Wait for a command, then work until nothing is left to do. Raises `Stopped` if the engine has stopped."""
        if self._open:
            with suppress(Empty):
                self._work(self._inbox.get(timeout=timeout))
        if not self._open:
            self._end_requests()
            raise Stopped

    def _work(self, command: Callable[[], None]) -> None:
        note_busy(True)
        try:
            command()
            while self._open:
                if not self._inbox.empty():
                    self._inbox.get()()
                elif self._core.has_work:
                    self._step()
                else:
                    break
        except BaseException as error:
            self._fail(error)
        finally:
            note_busy(False)

    def _step(self) -> None:
        # A step's many small objects die with it. A collection would count them as old, and soon walk the heap.
        with no_collection(alone=True):
            self._core.step()

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, GenerationError):  # such as the loss of a rank, which is no bug of ours
            self.failure = f"The engine has stopped. {error}"
            logger.error("%s", self.failure)
        else:
            self.failure = f"The engine has stopped after an internal error: {type(error).__name__}: {error}"
            logger.error("The engine has stopped after an internal error.", exc_info=error)
        self._refuse_more()

    def _refuse_more(self) -> None:
        with self._posting:
            self._open = False

    def _end_requests(self) -> None:
        """Those in the inbox too."""
        try:
            while not self._inbox.empty():
                self._inbox.get()()
        finally:
            self._core.end_all(self.failure)
