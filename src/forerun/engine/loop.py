"""The one loop, on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

from forerun.config import EngineConfig
from forerun.engine.executor import Executor
from forerun.engine.idle import IdleTask, IdleThread, LearningStats, note_busy
from forerun.engine.request import Request
from forerun.engine.sample import Sample
from forerun.errors import GenerationError
from forerun.outputs import FinishReason, Update
from forerun.scheduler import Scheduler
from forerun.step import Chunk, SequenceResult
from forerun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from forerun.worker import Worker

logger = logging.getLogger("forerun.engine")


@dataclass(frozen=True)
class EngineStats:
    """The load now, and totals since the start. Each of a request's `n` samples counts as one."""

    running: int
    waiting: int
    pages_used: int
    """In the fullest pool of pages, as is the total."""
    pages_total: int
    preemptions: int
    prefix_cache_queries: int
    """In tokens, as are the hits."""
    prefix_cache_hits: int
    steps: int
    draft_seconds: float
    target_seconds: float
    step_seconds: float
    """The whole of each step: the two above and all overhead, but not callbacks."""
    learning: LearningStats | None = None


class Loop:
    """Owns the scheduler, the executor and the open samples. Other threads reach them through its inbox only."""

    def __init__(self, config: EngineConfig, executor: Executor, tokenizer: Tokenizer, eos: frozenset[int]) -> None:
        self.failure: str | None = None
        self._executor = executor
        self._scheduler = Scheduler(config, executor.info)
        self._tokenizer = tokenizer
        self._eos = eos
        self._samples: dict[int, Sample] = {}
        # Samples whose prompt the first of their request is scoring. They start when it has, with its scores.
        self._awaiting_scores: set[int] = set()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._posting = threading.Lock()  # So that nothing enters the inbox after it was read for the last time.
        self._open = True
        self._idle: IdleThread | None = None
        self._posted = self._taken = self._steps = 0
        self._draft_seconds = self._target_seconds = self._step_seconds = 0.0
        # A daemon, because Python waits for other threads before it runs the exit handler that stops this one.
        self._thread = threading.Thread(target=self._run, name="forerun-engine", daemon=True)
        self._thread.start()

    def add(self, requests: Sequence[Request]) -> None:
        self._post(partial(self._add, requests), samples=sum(len(request.admissions) for request in requests))

    def abort(self, request: Request) -> None:
        if self._open:
            self._inbox.put(partial(self._abort, request))

    def reset_prefix_cache(self) -> None:
        done: Future[None] = Future()
        if threading.current_thread() is self._thread:
            self._reset_prefix_cache(done)
        else:
            self._post(partial(self._reset_prefix_cache, done))
        done.result()

    def run_when_idle(self, create: Callable[["Worker"], IdleTask]) -> None:
        """At most once, and before any request."""
        idle = IdleThread(create(self._executor.worker))
        idle.start()
        self._idle = idle

    def stop(self) -> None:
        """Abort what is open and free the models, after the step that is under way."""
        self._inbox.put(self._refuse_more)
        if threading.current_thread() not in (self._thread, self._idle):  # either may collect the engine as garbage
            self._thread.join()

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        pool = scheduler.pools.fullest
        return EngineStats(
            running=scheduler.running,
            waiting=scheduler.waiting + len(self._awaiting_scores) + self._posted - self._taken,
            pages_used=pool.used,
            pages_total=pool.count,
            preemptions=scheduler.preemptions,
            prefix_cache_queries=scheduler.prefix_cache_queries,
            prefix_cache_hits=scheduler.prefix_cache_hits,
            steps=self._steps,
            draft_seconds=self._draft_seconds,
            target_seconds=self._target_seconds,
            step_seconds=self._step_seconds,
            learning=self._idle.task.stats if self._idle else None,
        )

    def _run(self) -> None:
        note_busy(True)
        try:
            while self._open:
                if not self._inbox.empty():
                    self._inbox.get()()
                elif self._scheduler.idle:
                    self._await_command()()
                else:
                    self._step()
        except GenerationError as error:  # such as the loss of a rank, which is no bug of ours
            self.failure = f"The engine has stopped. {error}"
            logger.error("%s", self.failure)
        except BaseException as error:
            self.failure = f"The engine has stopped after an internal error: {type(error).__name__}: {error}"
            logger.exception("The engine has stopped after an internal error.")
        finally:
            self._shut_down()

    def _step(self) -> None:
        began = time.perf_counter()
        plan = self._scheduler.schedule()
        result = self._executor.run(plan)
        updates = {}
        for chunk, outcome in zip(plan.chunks, result.sequences, strict=True):
            if (update := self._read(chunk, outcome)) is not None:
                updates[chunk.sequence_id] = update
        self._scheduler.update(result)

        # Before any callback, so that whoever hears of a request's end finds its pages free and its time counted.
        deliveries = [(self._samples[sequence_id].request, update) for sequence_id, update in updates.items()]
        for sequence_id, update in updates.items():
            if update.finish_reason == "stop":
                self._scheduler.stop(sequence_id)
            if update.finish_reason is not None:
                self._forget(sequence_id)
        deliveries += [each for request, update in deliveries for each in self._share_scores(request, update)]
        if plan.chunks:
            self._steps += 1
            self._draft_seconds += result.draft_seconds
            self._target_seconds += result.target_seconds
            self._step_seconds += time.perf_counter() - began
        for request, update in deliveries:
            request.deliver(update)
        if self._scheduler.idle:
            self._scheduler.check_no_leak()

    def _read(self, chunk: Chunk, outcome: SequenceResult) -> Update | None:
        """A fault in turning one sample's tokens into text fails that sample alone."""
        sample = self._samples[chunk.sequence_id]
        try:
            return sample.read(chunk, outcome, self._scheduler.cached_tokens(chunk.sequence_id))
        except Exception as error:
            logger.exception("A request failed because its tokens could not be read.")
            outcome.error = f"The answer could not be read: {type(error).__name__}: {error}"
            return sample.end("error", outcome.error)

    def _await_command(self) -> Callable[[], None]:
        note_busy(False)
        command = self._inbox.get()
        note_busy(True)
        return command

    def _post(self, command: Callable[[], None], samples: int = 0) -> None:
        if self._open and not self._thread.is_alive():
            raise GenerationError("An LLM does not survive a fork. Create it in the process that uses it.")
        with self._posting:
            if not self._open:
                raise GenerationError(self.failure or "This LLM is closed. Create a new one.")
            self._posted += samples
            self._inbox.put(command)

    def _add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            for admission in request.admissions:
                self._samples[admission.sequence_id] = Sample(request, admission, self._tokenizer, self._eos)
                if admission.sample_index and request.admissions[0].params.prompt_logprobs is not None:
                    self._awaiting_scores.add(admission.sequence_id)
                else:
                    self._scheduler.add(admission)
                self._taken += 1

    def _share_scores(self, request: Request, first: Update) -> list[tuple[Request, Update]]:
        """If an update brings the scores that other samples await, start those. Returns the updates of any that end."""
        scores, ended = first.prompt_logprobs, []
        if scores is None or first.index:
            return []
        for admission in request.admissions[1:]:
            sequence_id = admission.sequence_id
            self._awaiting_scores.remove(sequence_id)
            self._samples[sequence_id].take_scores(scores)
            if len(scores) < admission.prompt_length:
                ended.append(self._forget(sequence_id).end("error", first.error))
            elif admission.max_length == admission.prompt_length:
                ended.append(self._forget(sequence_id).end("length"))
            else:
                self._scheduler.add(admission)
        return [(request, update) for update in ended]

    def _abort(self, request: Request) -> None:
        self._end([admission.sequence_id for admission in request.admissions], "abort")

    def _end(self, sequence_ids: list[int], reason: FinishReason) -> None:
        samples = [self._forget(sequence_id) for sequence_id in sequence_ids if sequence_id in self._samples]
        for sample in samples:
            sample.request.deliver(sample.end(reason, self.failure if reason == "error" else None))

    def _forget(self, sequence_id: int) -> Sample:
        self._scheduler.remove(sequence_id)
        self._awaiting_scores.discard(sequence_id)
        return self._samples.pop(sequence_id)

    def _reset_prefix_cache(self, done: Future[None]) -> None:
        try:
            self._scheduler.pools.clear_cache()
            self._executor.reset_prefix_cache()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    def _refuse_more(self) -> None:
        with self._posting:
            self._open = False

    def _shut_down(self) -> None:
        self._refuse_more()
        try:
            while not self._inbox.empty():
                self._inbox.get()()
            self._end(list(self._samples), "abort" if self.failure is None else "error")
        finally:
            note_busy(False)
            if self._idle:
                self._idle.stop()
            self._executor.close()
            del self._executor
