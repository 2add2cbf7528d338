"""The engine without a thread: add requests, and call `step` for as long as there is work."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from forerun.config import EngineConfig
from forerun.engine.executor import Executor
from forerun.engine.idle import LearningStats
from forerun.engine.request import Request
from forerun.engine.sample import Sample
from forerun.outputs import FinishReason, Update
from forerun.scheduler import Scheduler
from forerun.step import StepPlan, StepResult
from forerun.text.tokenizer import Tokenizer

logger = logging.getLogger("forerun.engine")

_News = tuple[Sample, Update]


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


class EngineCore:
    """Owns the scheduler, the executor and the open samples, and alone ends a sequence.

    One thread uses it, though any may ask for `stats`. Callbacks run on that thread, and may add or abort requests.
    """

    def __init__(
        self,
        config: EngineConfig,
        executor: Executor,
        tokenizer: Tokenizer,
        eos_tokens: frozenset[int] = frozenset(),
        streaming: bool = True,
    ) -> None:
        """A stop at one of `eos_tokens` has no `stop_reason`. `streaming` is as for the `Scheduler`."""
        self._executor = executor
        disk = executor.disk if config.prefix_cache_dir else None
        self._scheduler = Scheduler(config, executor.info, streaming, disk)
        self._tokenizer = tokenizer
        self._eos_tokens = eos_tokens
        self._samples: dict[int, Sample] = {}
        """By sequence id, until their last update is delivered."""
        self._awaiting_scores: set[int] = set()
        """Samples whose prompt the first of their request is scoring. They start when it has, with its scores."""
        self._steps = 0
        self._draft_seconds = self._target_seconds = self._step_seconds = 0.0

    @property
    def has_work(self) -> bool:
        return not self._scheduler.idle

    def add(self, request: Request) -> None:
        """Queue a request, once. If that cannot be done, it ends with "error" and the others are unharmed."""
        scores_prompt = request.admissions[0].params.prompt_logprobs is not None
        try:
            for admission in request.admissions:
                self._samples[admission.sequence_id] = Sample(request, admission, self._tokenizer, self._eos_tokens)
                if scores_prompt and admission.sample_index:
                    self._awaiting_scores.add(admission.sequence_id)
                else:
                    self._scheduler.add(admission)
        except Exception as error:
            logger.exception("A request could not be queued.")
            request.fail(f"The request could not be queued: {type(error).__name__}: {error}")
            self.abort(request)

    def abort(self, request: Request) -> None:
        """End its unfinished samples with "abort", if it has any."""
        self._end([each.sequence_id for each in request.admissions], "abort")

    def step(self) -> None:
        """One pass of the target, and an update for each sample that it advanced. After an exception, only close."""
        began = time.perf_counter()
        plan = self._scheduler.schedule()
        result = self._executor.run(plan)
        news = list(self._read(plan, result))
        self._scheduler.update(result)

        # Before any callback, so that whoever hears of a request's end finds its pages free and its time counted.
        for sample, update in news:
            if update.finish_reason is not None:
                self._scheduler.remove(sample.id, stopped=update.finish_reason == "stop")
        if self._awaiting_scores:
            news += [ended for sample, update in news for ended in self._share_scores(sample, update)]
        if plan.chunks:
            self._steps += 1
            self._draft_seconds += result.draft_seconds
            self._target_seconds += result.target_seconds
            self._step_seconds += time.perf_counter() - began
        self._deliver(news)
        if self._scheduler.idle:
            self._scheduler.check_no_leak()

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        pool = scheduler.pools.fullest
        return EngineStats(
            running=scheduler.running,
            waiting=scheduler.waiting + len(self._awaiting_scores),
            pages_used=pool.used,
            pages_total=pool.count,
            preemptions=scheduler.preemptions,
            prefix_cache_queries=scheduler.prefix_cache_queries,
            prefix_cache_hits=scheduler.prefix_cache_hits,
            steps=self._steps,
            draft_seconds=self._draft_seconds,
            target_seconds=self._target_seconds,
            step_seconds=self._step_seconds,
        )

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix, the drafters' and those on disk too."""
        self._executor.run(self._scheduler.releases())  # A drafter caches a text as it lets go of it.
        self._scheduler.pools.clear_cache()
        self._executor.reset_prefix_cache()

    def end_all(self, error: str | None = None) -> None:
        """End every open sample: with "error" if a cause is given, and otherwise with "abort"."""
        self._end(list(self._samples), "abort" if error is None else "error", error)

    def close(self, error: str | None = None) -> None:
        """`end_all`, and free the models."""
        try:
            self.end_all(error)
        finally:
            self._executor.close()
            del self._executor

    def _read(self, plan: StepPlan, result: StepResult) -> Iterator[_News]:
        """Turn tokens into text, and cut from `result` what follows a stop string. A fault fails one sample alone."""
        for chunk, outcome in zip(plan.chunks, result.sequences, strict=True):
            sample = self._samples[chunk.sequence_id]
            try:
                update = sample.read(chunk, outcome, self._scheduler.cached_tokens(sample.id))
            except Exception as error:
                logger.exception("A request failed because its tokens could not be read.")
                outcome.error = f"The answer could not be read: {type(error).__name__}: {error}"
                update = sample.end("error", outcome.error)
            if update is not None:
                yield sample, update

    def _share_scores(self, first: Sample, update: Update) -> Iterator[_News]:
        """If an update brings the scores that other samples await, start those. Yields the ones that end instead."""
        if update.index:
            return
        scores = update.prompt_logprobs or []
        for admission in first.request.admissions[1:]:
            if admission.sequence_id not in self._awaiting_scores:
                return
            self._awaiting_scores.remove(admission.sequence_id)
            sample = self._samples[admission.sequence_id]
            sample.take_scores(scores)
            if len(scores) < admission.prompt_length:
                yield sample, sample.end("error", update.error)
            elif admission.max_length == admission.prompt_length:
                yield sample, sample.end("length")
            else:
                self._scheduler.add(admission)

    def _end(self, sequence_ids: list[int], reason: FinishReason, error: str | None = None) -> None:
        samples = [self._samples[each] for each in sequence_ids if each in self._samples]
        try:
            for sample in samples:
                self._awaiting_scores.discard(sample.id)
                self._scheduler.remove(sample.id)
        finally:  # It may be the scheduler that has failed.
            self._deliver([(sample, sample.end(reason, error)) for sample in samples])

    def _deliver(self, news: list[_News]) -> None:
        for sample, update in news:
            if update.finish_reason is not None:
                self._samples.pop(sample.id, None)
            if not sample.request.deliver(update):
                self.abort(sample.request)
