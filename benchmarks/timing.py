"""Times modes against each other with `forerun.bench`, in repeats that each have prompts of their own."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Any

from tqdm import tqdm

from benchmarks.models import engine_arguments, without_thinking
from benchmarks.part import Figures
from benchmarks.settings import Settings
from forerun import SamplingParams
from forerun.bench import EngineMode, Mode, Reply, Run, Summary, measure, read_workload, summarize
from forerun.bench.lineup import Lineup
from forerun.bench.summary import decoding_speed
from forerun.config import EngineConfig
from forerun.files import Row

DEFAULT, PLAIN, LLAMA_CPP = "default", "plain", "llama.cpp"
_FEW_TOKENS = 16


def prompts_by_repeat(settings: Settings, model: str) -> list[list[Row]]:
    """The next prompt of each task, for as long as it has one. None is asked twice, since a peer may remember it."""
    tasks: dict[str | None, list[Row]] = {}
    for row in without_thinking(model, read_workload(settings.prompts, settings.repeats)):
        tasks.setdefault(row.task, []).append(row)
    return [[row for row in rows if row is not None] for rows in zip_longest(*tasks.values())]


@contextmanager
def engines(
    settings: Settings, model: str, weights: str, drafters: Mapping[str, Mapping[str, Any]] | None = None
) -> Iterator[dict[str, EngineMode]]:
    """Plain decoding, and the default or else each of these settings, on one copy of the weights.

    Plain decoding has an engine of its own, since its brief answers would teach a controller to expect short ones.
    """
    target = engine_arguments(settings, model, weights)
    with Lineup() as lineup:
        for name, arguments in {**(drafters or {DEFAULT: {}}), PLAIN: {"speculative_model": None}}.items():
            lineup.add(name, EngineConfig(**target, **arguments))
        yield lineup.modes


def with_brief_plain(modes: Mapping[str, EngineMode], settings: Settings) -> dict[str, EngineMode]:
    """Plain decoding's speed does not depend on the text, so a few tokens of each answer are enough to time it."""
    return {**modes, PLAIN: EngineMode(modes[PLAIN].llm, max_tokens=min(_FEW_TOKENS, settings.tokens))}


def time_modes(
    modes: Mapping[str, Mode],
    repeats: Sequence[Sequence[Row]],
    params: SamplingParams,
    *,
    batch_size: int = 1,
    after: Sequence[Run] = (),
) -> list[Run]:
    """The runs in `after`, and then those of these repeats. Without earlier runs, the modes are warmed up first."""
    runs, names = list(after), list(modes)
    with tqdm(total=len(modes) * sum(map(len, repeats)), unit="answer", leave=False, disable=None) as progress:
        for rows in repeats:
            repeat, batch = (runs[-1].repeat + 1, runs[-1].batch + 1) if runs else (0, 0)
            first = batch % len(names)  # so that the modes go on taking turns to be first
            turn = {name: modes[name] for name in names[first:] + names[:first]}
            new = measure(
                turn, rows, params, batch_size=batch_size, warm=bool(runs), on_run=lambda _: progress.update(batch_size)
            )
            runs += [dataclasses.replace(run, repeat=repeat, batch=batch + run.batch) for run in new]
    return runs


@contextmanager
def llama_cpp_servers(settings: Settings, model: str, weights: str) -> Iterator[dict[str, Mode]]:
    """One for each setting that is tried, and none if llama.cpp is not given.

    Start them before Forerun loads, or their reading of the file may push its mapped weights out of memory.
    """
    servers: dict[str, Mode] = {}
    with ExitStack() as running:
        if llama_cpp := settings.llama_cpp:
            for name, flags in llama_cpp.speculation(model).items():
                servers[name] = running.enter_context(llama_cpp.serving(llama_cpp.file(model, weights), flags))
        yield servers


def time_against_llama_cpp(
    settings: Settings, model: str, own: dict[str, EngineMode], servers: dict[str, Mode]
) -> tuple[list[Run], str | None]:
    """Runs of the default, plain decoding and the fastest of llama.cpp's servers, with that one's name.

    All the servers take part in the first repeat, and the fastest goes on. Plain decoding writes whole answers in
    that repeat too, for the comparison of texts.
    """
    first, *later = prompts_by_repeat(settings, model)
    runs = time_modes(own | servers, [first], settings.greedy)
    speeds = {name: decoding_speed([run.replies for run in runs if run.mode == name]) or 0 for name in servers}
    best = max(speeds, key=speeds.__getitem__, default=None)
    modes = with_brief_plain(own, settings) | ({best: servers[best]} if best else {})
    runs = time_modes(modes, later, settings.greedy, after=[run for run in runs if run.mode in modes])
    return [dataclasses.replace(run, mode=LLAMA_CPP) if run.mode == best else run for run in runs], best


def by_task(runs: Sequence[Run], mode: str, baseline: str = PLAIN) -> dict[str | None, Summary]:
    """The key None has all tasks together."""
    return {summary.task: summary for summary in summarize(runs, baseline) if summary.mode == mode}


def gain(runs: Sequence[Run], mode: str, baseline: str = PLAIN) -> Figures:
    """The decoding speed of a mode, and its ratios to the baseline's."""
    summaries = by_task(runs, mode, baseline)
    whole = summaries[None]
    return {
        "tokens_per_second": whole.tokens_per_second,
        "tokens_per_pass": whole.tokens_per_pass,
        "speed_up": whole.speed_up,
        "by_repeat": [ratio for ratio in whole.speed_up_by_repeat if ratio],
        "by_task": {task: summary.speed_up for task, summary in summaries.items() if task and summary.speed_up},
    }


def replies(runs: Sequence[Run], mode: str) -> list[Reply]:
    return [reply for run in runs if run.mode == mode for reply in run.replies]


def differing(runs: Sequence[Run], mode: str) -> int:
    """How many of a mode's answers do not begin with all that plain decoding wrote."""
    pairs = zip(replies(runs, mode), replies(runs, PLAIN), strict=True)
    return sum((own.token_ids or [])[: plain.tokens] != plain.token_ids for own, plain in pairs)
