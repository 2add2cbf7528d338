"""`forerun train`: a head for self-drafting."""

import dataclasses
import math
import shlex
from pathlib import Path
from typing import Annotated

import typer

from forerun.bench import EngineMode, measure, read_workload, summarize
from forerun.bench.tables import speeds
from forerun.cli.flags import settings_as_flags
from forerun.cli.loading import load
from forerun.cli.options import Encoding, require_file
from forerun.cli.terminal import console, notice, printable, progress_bar, staged_progress
from forerun.config import EngineConfig, SamplingParams
from forerun.errors import InputError
from forerun.files.samples import read_samples
from forerun.training.settings import TeacherQuantization, TrainingSettings

_USED = (
    "model",
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "hf_overrides",
    "hf_token",
    "download_dir",
    "chat_template",
    "chat_template_date",
    "allow_control_tokens",
    "dtype",
    "quantization",
    "device",
    "backend",
    "threads",
    "gpu_memory_utilization",
)
_MEASURED_TOKENS = 64


@settings_as_flags(without=[field.name for field in dataclasses.fields(EngineConfig) if field.name not in _USED])
def train(
    config: EngineConfig,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The head's folder: a new or empty one, or one with this model's head or unfinished training. By "
            "default it is in the cache, where [self] looks.",
        ),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Prompts, chat logs or texts like those that the head will serve. Without them, or once they are "
            "used up, the model answers synthetic prompts.",
        ),
    ] = None,
    encoding: Encoding = None,
    minutes: Annotated[
        float, typer.Option(help="Time to train, with earlier runs but without loading and measuring.")
    ] = TrainingSettings.minutes,
    tokens: Annotated[int | None, typer.Option(min=1, help="Most tokens for the model to score.")] = None,
    epochs: Annotated[
        int, typer.Option(min=1, help="Most passes of the head over those tokens.")
    ] = TrainingSettings.epochs,
    teacher_quantization: Annotated[
        TeacherQuantization,
        typer.Option(
            help="Quantize the model while it teaches. auto follows --quantization, or else is int8 on a CPU and "
            "none on a GPU."
        ),
    ] = "auto",
    exit_layer: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="How many of the model's first layers run for each guess, or 0 for none; by default what is fastest.",
        ),
    ] = None,
    measured: Annotated[bool, typer.Option("--measure/--no-measure", help="End by timing the head.")] = True,
) -> None:
    """Train a head, with which a model drafts for itself.

    It prints the head's folder. Run it again to resume after a kill, or with more minutes to improve the head.
    """
    if not 0 < minutes < math.inf:
        raise InputError(f"--minutes must be above 0, not {minutes:g}.")
    require_file(encoding, data, "--data")
    settings = TrainingSettings(
        output=output,
        samples=() if data is None else read_samples(data, encoding),
        minutes=minutes,
        tokens=tokens,
        epochs=epochs,
        teacher_quantization=teacher_quantization,
        exit_layer=exit_layer,
    )
    folder = _train(config, settings).resolve()
    print(printable(str(folder)), flush=True)
    notice(f"Use the head with --speculative-model {shlex.quote('[self]' if output is None else str(folder))}")
    if measured:
        _measure(dataclasses.replace(config, speculative_model=str(folder)))


def _train(config: EngineConfig, settings: TrainingSettings) -> Path:
    from forerun.training.offline import train

    with staged_progress("Loading the model") as progress:
        return train(config, settings, progress)


def _measure(config: EngineConfig) -> None:
    params = SamplingParams(temperature=0, max_tokens=_MEASURED_TOKENS)
    with load(config) as llm, progress_bar() as bar:
        longest = llm.engine.info.max_model_len - _MEASURED_TOKENS
        rows = read_workload(per_task=1)
        rows = [row for row in rows if len(llm.template.encode(row.conversation())) <= longest]
        if not rows:
            notice("The built-in prompts do not fit this model. Time the head with `forerun bench --input FILE`.")
            return
        modes = {"plain": EngineMode(llm, speculate=False), "self": EngineMode(llm)}
        timing = bar.add_task("Timing", total=len(rows) * len(modes))
        runs = measure(modes, rows, params, on_run=lambda _: bar.advance(timing))
    console().print(speeds(summarize(runs, "plain")).for_terminal())
