"""Prometheus metrics. Those that vLLM has keep its names and labels, so that dashboards carry over."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.outputs import SpeculationStats, Update

if TYPE_CHECKING:
    from forerun.engine import Engine
    from forerun.engine.core import EngineStats
    from forerun.engine.idle import LearningStats

_LABELS = ("model_name", "engine")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_ENGINE_TOTALS = (
    "preemptions",
    "prefix_cache_queries",
    "prefix_cache_hits",
    "draft_seconds",
    "target_seconds",
    "step_seconds",
)


class Metrics(Collector):
    """One server's metrics."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._models: list[ModelMetrics] = []
        self.http_requests = Counter(
            "http_requests",
            "HTTP answers, by route and status.",
            ("handler", "method", "status"),
            registry=self._registry,
        )
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def add_model(self, name: str) -> ModelMetrics:
        self._models.append(ModelMetrics(name))
        return self._models[-1]

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """A metric may appear only once, with the samples of all models."""
        families: dict[str, Metric] = {}
        for family in (family for model in self._models for family in model.collect()):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        yield from families.values()


class ModelMetrics:
    """One model's metrics, whose totals go on from one load to the next. Only the event loop counts in them."""

    def __init__(self, model_name: str) -> None:
        self._labels = [model_name, "0"]
        self._histograms: list[Histogram] = []
        self._engines: tuple[Engine | None, collections.Counter[str]] = None, collections.Counter()
        """The engine that is loaded, and the totals of earlier ones. One value, since another thread replaces it."""
        self.loaded = False
        self.loads = 0
        self.reserved_bytes = 0
        self.speculation = SpeculationStats()
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.between_steps = self._histogram(
            "inter_token_latency_seconds", "Between a sample's steps, each of which may write several tokens."
        )
        self.per_token = self._histogram(
            "request_time_per_output_token_seconds", "A sample's mean time for each token after its first."
        )
        self.decoding = self._histogram("request_decode_time_seconds", "From the first token to the last.")
        self.latency = self._histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.prompt_length = self._histogram("request_prompt_tokens", "Tokens of a prompt.", _TOKENS)
        self.answer_length = self._histogram("request_generation_tokens", "Tokens of an answer.", _TOKENS)

    def follow(self, engine: Engine | None) -> None:
        """Report this engine's load and totals from now on, in place of the last one's."""
        self._engines = engine, self._read_engine()[1]

    def _read_engine(self) -> tuple[EngineStats | None, collections.Counter[str]]:
        engine, earlier = self._engines
        if engine is None:
            return None, earlier
        stats = engine.stats()
        return stats, earlier + collections.Counter({name: getattr(stats, name) for name in _ENGINE_TOTALS})

    def collect(self) -> Iterator[Metric]:
        (stats, totals), guesses = self._read_engine(), self.speculation
        levels = (stats.running, stats.waiting, stats.pages_used / stats.pages_total) if stats else (0, 0, 0)
        for histogram in self._histograms:
            yield from histogram.collect()
        for name, meaning, level in (
            ("vllm:num_requests_running", "Samples in the running batch, which hold pages.", levels[0]),
            ("vllm:num_requests_waiting", "Samples in the queue.", levels[1]),
            ("vllm:kv_cache_usage_perc", "Share in use of the fullest pool of pages, from 0 to 1.", levels[2]),
            ("forerun:model_loaded", "1 while the model is loaded.", self.loaded),
            ("forerun:model_reserved_bytes", "The model's part of the memory budget.", self.reserved_bytes),
        ):
            gauge = GaugeMetricFamily(name, meaning, labels=_LABELS)
            gauge.add_metric(self._labels, level)
            yield gauge
        for name, meaning, count in (
            ("vllm:prompt_tokens", "Tokens of prompts.", self.prompt_tokens),
            ("vllm:generation_tokens", "Tokens written.", self.generation_tokens),
            ("vllm:num_preemptions", "Samples that gave up their pages.", totals["preemptions"]),
            ("vllm:prefix_cache_queries", "Tokens sought in the prefix cache.", totals["prefix_cache_queries"]),
            ("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", totals["prefix_cache_hits"]),
            ("vllm:spec_decode_num_drafts", "Trees that the target checked.", guesses.speculative_passes),
            ("vllm:spec_decode_num_draft_tokens", "Guesses that the target checked.", guesses.drafted),
            ("vllm:spec_decode_num_accepted_tokens", "Guesses accepted.", guesses.accepted),
            ("forerun:model_loads", "Times that the model was loaded.", self.loads),
            ("forerun:draft_seconds", "Time spent drafting.", totals["draft_seconds"]),
            ("forerun:target_seconds", "Time spent in the target's passes.", totals["target_seconds"]),
            ("forerun:step_seconds", "Time spent in steps.", totals["step_seconds"]),
        ):
            counter = CounterMetricFamily(name, meaning, labels=_LABELS)
            counter.add_metric(self._labels, count)
            yield counter
        if stats and stats.learning:
            yield from self._learning(stats.learning)
        accepted_at = {str(depth - 1): guesses.accepted_by_depth[depth] for depth in sorted(guesses.drafted_by_depth)}
        for name, meaning, label, counts in (
            (
                "vllm:request_success",
                "Samples that ended: stop, length, abort or error.",
                "finished_reason",
                self.finished,
            ),
            ("vllm:spec_decode_num_accepted_tokens_per_pos", "Guesses accepted, by depth.", "position", accepted_at),
            ("forerun:draft_tokens", "Guesses checked, by drafter.", "drafter", guesses.drafted_by_drafter),
            ("forerun:accepted_tokens", "Guesses accepted, by drafter.", "drafter", guesses.accepted_by_drafter),
            ("forerun:backoffs", "Passes that checked no guess, by reason.", "reason", guesses.backoffs),
        ):
            counter = CounterMetricFamily(name, meaning, labels=(*_LABELS, label))
            for key, count in counts.items():
                counter.add_metric([*self._labels, key], count)
            yield counter

    def _learning(self, stats: LearningStats) -> Iterator[Metric]:
        for kind, name, meaning, value in (
            (GaugeMetricFamily, "active", "1 until learning has ended.", stats.active),
            (GaugeMetricFamily, "own_tokens", "Tokens of the model's own text to learn from.", stats.own_tokens),
            (CounterMetricFamily, "request_tokens", "Tokens of requests learnt from.", stats.request_tokens),
            (CounterMetricFamily, "swaps", "Better heads that were put to use.", stats.swaps),
            (GaugeMetricFamily, "first_guess", "Share of held-out tokens that the head foresaw.", stats.first_guess),
        ):
            if value is not None:
                metric = kind(f"forerun:learning_{name}", meaning, labels=_LABELS)
                metric.add_metric(self._labels, value)
                yield metric

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
        family = Histogram(f"vllm:{name}", meaning, _LABELS, buckets=buckets, registry=None)
        self._histograms.append(family)
        return family.labels(*self._labels)


class SampleMeter:
    """Feeds the metrics from one sample's updates. Make it when the request arrives."""

    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics
        self._arrival = time.perf_counter()
        self._first = self._latest = 0.0
        self._tokens = 0
        self._finished = False

    def observe(self, update: Update, prompt_length: int) -> None:
        metrics = self._metrics
        if not self._first:
            self._first = update.time
            metrics.first_token.observe(update.time - self._arrival)
            metrics.prompt_tokens += prompt_length
        elif update.token_ids:
            metrics.between_steps.observe(update.time - self._latest)
        self._latest = update.time
        self._tokens += len(update.token_ids)
        metrics.generation_tokens += len(update.token_ids)
        metrics.speculation += update.speculation
        if update.finish_reason is None:
            return
        self.finish(update.finish_reason)
        metrics.latency.observe(update.time - self._arrival)
        metrics.decoding.observe(update.time - self._first)
        metrics.prompt_length.observe(prompt_length)
        metrics.answer_length.observe(self._tokens)
        if self._tokens > 1:
            metrics.per_token.observe((update.time - self._first) / (self._tokens - 1))

    def finish(self, reason: str) -> None:
        """Count the sample's end, unless that is done."""
        if not self._finished:
            self._finished = True
            self._metrics.finished[reason] += 1


class CountRequests:
    """Counts answers. Labels come from the routes and not from the request, so their number is bounded."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def count(status: int) -> None:
            handler = getattr(scope.get("route"), "path", "none")
            method = scope["method"] if scope["method"] in ("GET", "POST") else "other"
            self._metrics.http_requests.labels(handler, method, f"{status // 100}xx").inc()

        async def send_counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                count(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, send_counted)
        except Exception:
            count(500)
            raise
