"""`forerun bench`: plain against speculative decoding."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from forerun.bench import Mode, Summary, measure, read_workload, report, summarize
from forerun.bench.machine import Machine, peak_memory_bytes
from forerun.bench.workload import batches
from forerun.cli.flags import settings_as_flags
from forerun.cli.loading import load, require_speculation
from forerun.cli.options import Raw, check_destination
from forerun.cli.terminal import console, notice, printable, progress_bar
from forerun.config import EngineConfig, SamplingParams
from forerun.errors import GenerationError, InputError


@settings_as_flags(without=("n", "speculate"), temperature=0.0, max_tokens=96)
def bench(
    config: EngineConfig,
    params: SamplingParams,
    input: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Prompts, each with a task, in place of the built-in ones.")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write every figure here, as JSON.")] = None,
    per_task: Annotated[int | None, typer.Option(min=1, help="Use only this many prompts of each task.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="How many times to run each prompt in each mode.")] = 1,
    batch_size: Annotated[int, typer.Option(min=1, help="How many prompts run at once.")] = 1,
    control: Annotated[bool, typer.Option("--control", help="Also time plain against plain: the noise.")] = False,
    raw: Raw = False,
) -> None:
    """Time plain against speculative decoding, task by task.

    It fails if any text differs between them.
    """
    rows = read_workload(input, per_task)
    run_count = len(batches(rows, batch_size)) * repeats
    if batch_size > config.max_num_seqs:
        raise InputError(f"Only {config.max_num_seqs} prompts run at once. Raise --max-num-seqs or lower --batch-size.")
    if output is not None:
        check_destination(output, input)
    require_speculation(config, params)
    with load(config, raw) as llm:
        plain = Mode(llm, dataclasses.replace(params, speculate=False))
        modes = {"plain": plain, "speculative": Mode(llm, params)} | ({"control": plain} if control else {})
        with progress_bar() as bar:
            timing = bar.add_task("Timing", total=run_count * len(modes))
            runs = measure(
                modes, rows, repeats=repeats, batch_size=batch_size, raw=raw, on_run=lambda _: bar.advance(timing)
            )
        summaries = summarize(runs, "plain")
        document = report.document(modes, runs, summaries)
        info = llm.engine.info

    screen = console(stderr=False)
    for line in (
        f"Model: {config.model}; drafters: {', '.join(info.drafters) or 'none'}; back end: {info.backend}",
        f"Machine: {Machine.here()}; peak memory {peak_memory_bytes() / 2**30:.2f} GiB",
        f"Workload: {len(rows)} prompts, {batch_size} at a time, up to {params.max_tokens} tokens each, "
        f"temperature {params.temperature:g}, repeats: {repeats}\n",
    ):
        screen.print(printable(line), soft_wrap=True)
    screen.print(report.table(summaries))
    if output is not None:
        output.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
    _check_texts(summaries, config)


def _check_texts(summaries: list[Summary], config: EngineConfig) -> None:
    differing = dict.fromkeys(str(row) for summary in summaries for row in summary.differing)
    if differing and config.speculation.verification == "rejection":
        notice("Texts differ, as they may: rejection sampling keeps the distribution but not the text.")
    elif differing:
        raise GenerationError(
            f"The text was not always plain decoding's, for the rows with these ids: {', '.join(differing)}. "
            "Only the reference back end may do that; on any other it is a bug, so please report it."
        )
