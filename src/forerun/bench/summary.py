"""Runs to figures: speeds, ratios and whether the texts were the same."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from forerun.bench.runs import Run
from forerun.outputs import RequestOutput, SpeculationStats


@dataclass(frozen=True, slots=True)
class Summary:
    """One mode on one task. Ratios are against the baseline; a figure that the runs cannot give is None."""

    mode: str
    task: str | None
    """None for all tasks together."""
    tokens: int
    tokens_per_second: float | None
    """Decoding speed: the tokens after the first, over the time after the first."""
    speed_up: float | None
    speed_up_by_repeat: list[float | None]
    overall_tokens_per_second: float | None
    """All tokens over all the time, that of reading the prompts included."""
    acceptance: float | None
    tokens_per_pass: float | None
    """After the first token."""
    first_token_seconds: float | None
    """The mean."""
    first_token_ratio: float | None
    differing: list[str | int]
    """Ids of the rows whose tokens were ever not those of the baseline's first run."""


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


def decoding_speed(batches: Sequence[Sequence[RequestOutput]]) -> float | None:
    """Tokens after each sample's first, over the time from each batch's first token to its last."""
    tokens, seconds = 0, 0.0
    for batch in batches:
        tokens += _later_tokens(batch)
        if firsts := [each.metrics.first_token_time for each in batch if each.metrics.first_token_time is not None]:
            seconds += _end(batch) - min(firsts)
    return ratio(tokens, seconds) if tokens else None


def tokens_per_pass(outputs: Sequence[RequestOutput]) -> float | None:
    """Tokens after each sample's first, over the passes that wrote them."""
    firsts = sum(bool(sample.token_ids) for output in outputs for sample in output.outputs)
    return ratio(_later_tokens(outputs), sum(output.speculation.passes for output in outputs) - firsts)


def first_token_seconds(outputs: Sequence[RequestOutput]) -> float | None:
    """The mean wait for a first token."""
    metrics = [output.metrics for output in outputs]
    waits = [each.first_token_time - each.arrival_time for each in metrics if each.first_token_time is not None]
    return statistics.fmean(waits) if waits else None


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def _summary(task: str | None, runs: list[Run], baseline: list[Run]) -> Summary:
    def speed(of: list[Run], repeat: int | None = None) -> float | None:
        return decoding_speed([run.outputs for run in of if repeat in (None, run.repeat)])

    outputs = [output for run in runs for output in run.outputs]
    stats = sum((output.speculation for output in outputs), SpeculationStats())
    tokens = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    seconds = sum(_end(run.outputs) - min(output.metrics.arrival_time for output in run.outputs) for run in runs)
    wait = first_token_seconds(outputs)
    expected = {run.batch: run.outputs for run in reversed(baseline)}
    differing = [
        row.id
        for run in runs
        for row, output, reference in zip(run.rows, run.outputs, expected[run.batch], strict=True)
        if output.outputs[0].token_ids != reference.outputs[0].token_ids
    ]
    return Summary(
        mode=runs[0].mode,
        task=task,
        tokens=tokens,
        tokens_per_second=speed(runs),
        speed_up=ratio(speed(runs), speed(baseline)),
        speed_up_by_repeat=[
            ratio(speed(runs, repeat), speed(baseline, repeat)) for repeat in sorted({run.repeat for run in runs})
        ],
        overall_tokens_per_second=ratio(tokens, seconds),
        acceptance=ratio(stats.accepted, stats.drafted),
        tokens_per_pass=tokens_per_pass(outputs),
        first_token_seconds=wait,
        first_token_ratio=ratio(wait, first_token_seconds([output for run in baseline for output in run.outputs])),
        differing=list(dict.fromkeys(differing)),
    )


def _later_tokens(outputs: Sequence[RequestOutput]) -> int:
    return sum(len(sample.token_ids[1:]) for output in outputs for sample in output.outputs)


def _end(outputs: Sequence[RequestOutput]) -> float:
    return max(output.metrics.finished_time or 0.0 for output in outputs)
