"""Carries requests to the engine's thread, and its updates back to the event loop."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from forerun.engine.idle import note_request
from forerun.outputs import Update
from forerun.server import limits
from forerun.server.errors import ApiError, engine_stopped
from forerun.server.job import Job
from forerun.server.metrics import SampleMeter

if TYPE_CHECKING:
    from forerun.engine import Request
    from forerun.server.models.language import LanguageModel

_PREPARING_THREADS = 4

_Result = TypeVar("_Result")


class Generations:
    """The requests that are open, and the bound on them. Only the event loop uses it."""

    def __init__(self, places: Callable[[], int]) -> None:
        """`places` gives the number of samples that may be running or waiting."""
        self.threads = ThreadPoolExecutor(_PREPARING_THREADS, thread_name_prefix="forerun-prompt")
        """For parsing, rendering, tokenizing and the engine's checks, which compile schemas."""
        self._places = places
        self._open: set[Generation] = set()
        self._running = 0
        self._ended: ApiError | None = None

    def open(self, model: LanguageModel, samples: int) -> Generation:
        """Take places for a request, or refuse it. The caller must `close` what it gets."""
        if model.failure is not None:
            raise engine_stopped(model.failure)
        self._require_room(samples)
        note_request()
        generation = Generation(model, samples, self.threads, on_close=self._open.discard)
        self._open.add(generation)
        return generation

    async def run(self, work: Callable[[], _Result], threads: Executor | None = None) -> _Result:
        """Parse or tokenize off the event loop. That shares the threads, so it takes a place as a sample does."""

        def unless_ended() -> _Result:
            if self._ended is not None:
                raise self._ended
            return work()

        with self.place():
            return await asyncio.wrap_future((threads or self.threads).submit(unless_ended))

    @contextmanager
    def place(self) -> Iterator[None]:
        """One place, for a request that has no samples yet."""
        self._require_room(1)
        note_request()
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    def fail_all(self, error: ApiError) -> None:
        """End what is open and what waits for a thread."""
        self._ended = error
        for generation in list(self._open):
            generation.fail(error)

    def _require_room(self, samples: int) -> None:
        taken = self._running + sum(generation.unfinished for generation in self._open)
        if taken and taken + samples > self._places():
            message = f"The queue is full: {taken:,} samples are running or waiting. Try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})


class Generation:
    """One request's samples, from their submission to their last update."""

    def __init__(
        self, model: LanguageModel, samples: int, threads: Executor, on_close: Callable[[Generation], None]
    ) -> None:
        self.unfinished = samples
        self._engine = model.engine
        self._threads = threads
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._meters = [SampleMeter(model.metrics) for _ in range(samples)]
        self._unsent: deque[tuple[int, Update]] = deque()
        self._unsent_tokens = 0
        self._news = asyncio.Event()
        self._failure: ApiError | None = None
        self._requests: list[Request] = []
        self._closed = False

    async def start(self, prepare: Callable[[], Job]) -> Job:
        """Make the job and check it, off the loop, then queue all its prompts or none. A refusal is raised here."""
        job, requests = await self._loop.run_in_executor(self._threads, self._check, prepare)
        if self._failure is not None:
            raise self._failure
        self._engine.start(requests)
        self._requests = requests
        return job

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        """Each update with its choice's index. A failure raises ApiError, after the updates that came before it."""
        while True:
            while self._unsent:
                index, update = self._unsent.popleft()
                self._unsent_tokens -= len(update.token_ids)
                yield index, update
                if self._unsent:
                    await asyncio.sleep(0)  # A long backlog must not keep the loop from other streams.
            if self._failure is not None:
                raise self._failure
            if not self.unfinished:
                return
            self._news.clear()
            await self._news.wait()

    def fail(self, error: ApiError) -> None:
        if self.unfinished and not self._closed:
            self._failure = error
            self._news.set()
            self.close()

    def close(self) -> None:
        """Stop whatever still runs, and give up the places."""
        self._closed = True
        requests, self._requests = self._requests, []
        if self.unfinished and requests:
            for request in requests:
                request.abort()
            for meter in self._meters:
                meter.finish("abort")
        self._on_close(self)

    def _check(self, prepare: Callable[[], Job]) -> tuple[Job, list[Request]]:
        job = prepare()
        return job, job.requests(self._engine, partial(self._hand_over, job))

    def _hand_over(self, job: Job, index: int, update: Update) -> None:
        """Runs on the engine's thread, which must never wait for a client."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._receive, job, index, update)

    def _receive(self, job: Job, index: int, update: Update) -> None:
        if self._closed:
            return
        self._meters[index].observe(update, len(job.prompts[index // job.params.n]))
        if update.finish_reason in ("error", "abort"):
            self.fail(self._explain(job, update))
            return
        self._unsent.append((index, update))
        self._unsent_tokens += len(update.token_ids)
        self.unfinished -= update.finish_reason is not None
        self._news.set()
        if self._unsent_tokens > limits.MAX_UNSENT_TOKENS and self.unfinished:
            self._unsent.clear()
            message = f"The client fell more than {limits.MAX_UNSENT_TOKENS:,} tokens behind. Read the stream sooner."
            self.fail(ApiError(408, message, code="slow_reader"))

    def _explain(self, job: Job, update: Update) -> ApiError:
        if self._engine.failure is not None or update.finish_reason == "abort":
            return engine_stopped(self._engine.failure or "The engine was closed.")
        return job.failure(update)
