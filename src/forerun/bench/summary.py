"""Runs to figures: speeds, ratios, latencies and whether the texts were the same."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from forerun.bench.mode import Reply
from forerun.bench.runs import Run
from forerun.outputs import SpeculationStats


@dataclass(frozen=True, slots=True)
class Latency:
    """Seconds, over requests."""

    median: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self | None:
        return cls(*np.percentile(seconds, [50, 99]).tolist()) if seconds else None


@dataclass(frozen=True, slots=True)
class Summary:
    """One mode on one task. Ratios are against the baseline; a figure that the runs cannot give is None."""

    mode: str
    task: str | None
    """None for all tasks together."""
    requests: int
    tokens: int
    tokens_per_second: float | None
    """Decoding speed: the tokens after the first, over the time after the first."""
    speed_up: float | None
    speed_up_by_repeat: list[float | None]
    throughput: float | None
    """All tokens over all the time, that of reading the prompts included."""
    throughput_ratio: float | None
    prompts_per_hour: float | None
    acceptance: float | None
    tokens_per_pass: float | None
    """After the first token."""
    first_token: Latency | None
    first_token_ratio: float | None
    """Of the means."""
    per_token: Latency | None
    """Each request's time after its first token, over its later tokens."""
    differing: list[str | int]
    """Ids of the rows whose text was ever not that of the baseline's first run."""

    @property
    def merit(self) -> float:
        """What modes are ranked by: decoding speed, or throughput if every answer had one token."""
        return self.tokens_per_second or self.throughput or 0


def summarize(runs: Sequence[Run], baseline: str | None = None) -> list[Summary]:
    """Each mode on each task, then on all together. The baseline is by default the mode that ran first."""
    baseline = baseline or runs[0].mode
    modes = dict.fromkeys([baseline, *(run.mode for run in runs)])
    tasks = list(dict.fromkeys(run.task for run in runs))

    def select(mode: str, task: str | None) -> list[Run]:
        return [run for run in runs if run.mode == mode and task in (None, run.task)]

    return [
        _summary(task, select(mode, task), select(baseline, task))
        for task in ([*tasks, None] if len(tasks) > 1 else [None])
        for mode in modes
    ]


def decoding_speed(batches: Sequence[Sequence[Reply]]) -> float | None:
    """Tokens after each answer's first, over the time from each batch's first token to its last."""
    tokens = sum(_later_tokens(batch) for batch in batches)
    seconds = sum(max(each.last for each in batch) - min(each.first for each in batch) for batch in batches)
    return ratio(tokens, seconds) if tokens else None


def tokens_per_pass(replies: Sequence[Reply]) -> float | None:
    """Tokens after each answer's first, over the passes that wrote them."""
    passes = sum(each.speculation.passes - bool(each.tokens) for each in replies if each.speculation)
    return ratio(_later_tokens(replies), passes)


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def _summary(task: str | None, runs: list[Run], baseline: list[Run]) -> Summary:
    def speed(of: list[Run], repeat: int | None = None) -> float | None:
        return decoding_speed([run.replies for run in of if repeat in (None, run.repeat)])

    replies = _replies(runs)
    stats = sum((each.speculation for each in replies if each.speculation), SpeculationStats())
    expected = {run.batch: run.replies for run in reversed(baseline)}
    differing = [
        row.id
        for run in runs
        for row, reply, reference in zip(run.rows, run.replies, expected[run.batch], strict=True)
        if not reply.agrees_with(reference)
    ]
    return Summary(
        mode=runs[0].mode,
        task=task,
        requests=len(replies),
        tokens=sum(each.tokens for each in replies),
        tokens_per_second=speed(runs),
        speed_up=ratio(speed(runs), speed(baseline)),
        speed_up_by_repeat=[
            ratio(speed(runs, repeat), speed(baseline, repeat)) for repeat in sorted({run.repeat for run in runs})
        ],
        throughput=_throughput(runs),
        throughput_ratio=ratio(_throughput(runs), _throughput(baseline)),
        prompts_per_hour=ratio(3600 * len(replies), _seconds(runs)),
        acceptance=ratio(stats.accepted, stats.drafted),
        tokens_per_pass=tokens_per_pass(replies),
        first_token=Latency.of(_waits(runs)),
        first_token_ratio=ratio(statistics.fmean(_waits(runs)), statistics.fmean(_waits(baseline))),
        per_token=Latency.of([(each.last - each.first) / each.later_tokens for each in replies if each.later_tokens]),
        differing=list(dict.fromkeys(differing)),
    )


def _replies(runs: Sequence[Run]) -> list[Reply]:
    return [reply for run in runs for reply in run.replies]


def _waits(runs: Sequence[Run]) -> list[float]:
    return [reply.first - reply.asked for reply in _replies(runs)]


def _seconds(runs: Sequence[Run]) -> float:
    return sum(max(each.last for each in run.replies) - min(each.asked for each in run.replies) for run in runs)


def _throughput(runs: Sequence[Run]) -> float | None:
    return ratio(sum(reply.tokens for reply in _replies(runs)), _seconds(runs))


def _later_tokens(replies: Sequence[Reply]) -> int:
    return sum(reply.later_tokens for reply in replies)
