"""`forerun bench`: each drafter and peer against plain decoding."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from forerun.bench.advice import advice, setting
from forerun.bench.peers.server import ServerMode
from forerun.bench.report import CONTROL, INTERRUPTED, PLAIN, Report
from forerun.bench.settings import BenchSettings, Trial, with_drafter
from forerun.bench.tables import tables
from forerun.bench.workload import batches, read_workload
from forerun.cli.flags import settings_as_flags
from forerun.cli.loading import require_speculation
from forerun.cli.options import Encoding, Raw, require_file
from forerun.cli.terminal import console, notice, printable, staged_progress
from forerun.config import EngineConfig, SamplingParams
from forerun.errors import GenerationError, InputError
from forerun.files import Row
from forerun.files.atomic import write_atomically
from forerun.files.destinations import check_destination

_T = TypeVar("_T")
_QUICK_PROMPTS = 5
_TEMPERATURES = (0.0, 0.7)
_CLIENTS = (1, 4, 8)
_TRANSFORMERS = "transformers"


@settings_as_flags(without=("n", "speculate", "prefix_cache_dir", "prefix_cache_gb"), temperature=0.0, max_tokens=64)
def bench(
    config: EngineConfig,
    params: SamplingParams,
    input: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Prompts, each with a task, in place of the built-in ones.")
    ] = None,
    encoding: Encoding = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write every figure and each request's timing here, as JSON for `forerun plan`. It holds no prompt "
            "or answer.",
        ),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write a self-contained page with plots here. It shows the opening of each prompt."
        ),
    ] = None,
    per_task: Annotated[
        int | None, typer.Option(min=1, help="Use this many prompts of each task; by default about five in all.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="How many times to run each prompt in each mode.")] = 2,
    batch_size: Annotated[int, typer.Option(min=1, help="How many prompts run at once in the main run.")] = 1,
    drafter: Annotated[
        list[str] | None,
        typer.Option(
            help="A speculative model to time beside the engine's own, or none; by default lookup and any cached "
            "head. May be repeated."
        ),
    ] = None,
    peer: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=URL", help="An OpenAI-compatible server, or transformers. May be repeated."),
    ] = None,
    temperatures: Annotated[
        str | None, typer.Option(metavar="LIST", help="Temperatures to sweep, or none; by default 0,0.7.")
    ] = None,
    clients: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="Numbers of clients to sweep, or none. Each needs as many different prompts; by default those of "
            "1,4,8 that have them.",
        ),
    ] = None,
    control: Annotated[
        bool, typer.Option("--control", help="Also time plain against plain, which shows the machine's noise.")
    ] = False,
    memory: Annotated[bool, typer.Option(help="Load each mode in a new process, to find its peak memory.")] = True,
    raw: Raw = False,
) -> None:
    """Time each drafter against plain decoding, task by task, and recommend one.

    It fails if a drafter changes any text.
    """
    require_file(encoding, input, "--input")
    everything = read_workload(input, per_task, encoding)
    main = Trial(everything if per_task else _quick(everything, batch_size), params, batch_size, repeats)
    from forerun.ops.devices import with_device_defaults

    config = with_device_defaults(config)
    _check_batch(main, config, "--batch-size")
    settings = BenchSettings(
        main=main,
        temperatures=_temperature_sweep(main, temperatures),
        clients=_client_sweep(main, read_workload(input, encoding=encoding), clients, config),
        drafters=_drafters(drafter, config),
        raw=raw,
        control=control,
        memory=memory,
        transformers=_TRANSFORMERS in (peer or ()),
    )
    if settings.transformers and batch_size > 1:
        raise InputError("transformers guesses for one prompt at a time. Leave out that peer or --batch-size.")
    _check_destinations(output, html, input)
    require_speculation(config, params)
    servers = _servers([each for each in peer or () if each != _TRANSFORMERS], config.model)
    if input and len(main.rows) < len(everything):
        notice(f"Timing {len(main.rows)} of the {len(everything):,} prompts. For more, give --per-task.")

    from forerun.bench.suite import run_benchmark

    with staged_progress() as progress:
        report = run_benchmark(config, settings, servers, progress)
    with ExitStack() as each:  # runs them all, from the last, even if one fails
        each.callback(_show, report)
        if html is not None:
            each.callback(_save_page, html, report, main.rows)
        if output is not None:
            each.callback(write_atomically, output, report.to_json().encode())
    _check_texts(report, config)
    if INTERRUPTED in report.gaps:
        raise KeyboardInterrupt
    if report.gaps:
        raise GenerationError(f"The report is incomplete. {' '.join(report.gaps)}")


def _check_destinations(output: Path | None, html: Path | None, input: Path | None) -> None:
    for path in filter(None, (output, html)):
        check_destination(path, input)
    if output and html and output.resolve() == html.resolve():
        raise InputError(f"--output and --html both name {output}. Give each a file of its own.")


def _quick(rows: list[Row], batch_size: int) -> list[Row]:
    """Rows come with their tasks in turn, so the first few have every task."""
    return rows[: max(_QUICK_PROMPTS, len({row.task for row in rows})) if batch_size == 1 else batch_size]


def _check_batch(trial: Trial, config: EngineConfig, flag: str) -> None:
    if trial.clients > config.max_num_seqs:
        raise InputError(f"Only {config.max_num_seqs} prompts run at once. Raise --max-num-seqs or lower {flag}.")
    batches(trial.rows, trial.clients, flag)


def _temperature_sweep(main: Trial, listed: str | None) -> list[Trial]:
    values = _TEMPERATURES if listed is None else _numbers(listed, float, "--temperatures", "0,0.7")
    if pinned := next((row for row in main.rows if "temperature" in row.request), None):
        if listed is not None and values:
            raise InputError(f"The prompt on line {pinned.line} sets its own temperature, so it cannot be swept.")
        return []
    others = [value for value in values if value != main.params.temperature]
    return [Trial(main.rows, dataclasses.replace(main.params, temperature=each), main.clients) for each in others]


def _client_sweep(main: Trial, rows: list[Row], listed: str | None, config: EngineConfig) -> list[Trial]:
    """Each is one batch, or as many as it takes to cover the main trial's prompts."""
    if listed is None:
        counts: Sequence[int] = [count for count in _CLIENTS if count <= min(len(rows), config.max_num_seqs)]
    else:
        counts = _numbers(listed, int, "--clients", "1,4,16")
    trials = []
    for count in (count for count in counts if count != main.clients):
        if count < 1:
            raise InputError(f"--clients takes numbers from 1 up, not {count}.")
        trials.append(Trial(rows[: max(len(main.rows) // count, 1) * count], main.params, count))
        _check_batch(trials[-1], config, "--clients")
    return trials


def _numbers(listed: str, kind: Callable[[str], _T], flag: str, example: str) -> list[_T]:
    try:
        return [] if listed == "none" else list(dict.fromkeys(map(kind, listed.split(","))))
    except ValueError:
        raise InputError(f"{flag} takes a list such as {example}, or none; not {listed!r}.") from None


def _drafters(named: list[str] | None, config: EngineConfig) -> list[str] | None:
    if not named:
        return None
    drafters = [model for each in named if (model := with_drafter(config, each).speculation.model)]
    if drafters and not config.in_process:
        raise InputError("With several ranks or speculative_async, time one drafter a run. Leave out --drafter.")
    return drafters


def _servers(peers: list[str], model: str) -> dict[str, ServerMode]:
    servers: dict[str, ServerMode] = {}
    for peer in peers:
        name, _, url = peer.partition("=")
        if not name.strip() or not url:
            raise InputError(f"--peer takes NAME=URL, such as vllm=http://127.0.0.1:8000/v1, or {_TRANSFORMERS}.")
        if name in (*servers, PLAIN, CONTROL) or name.startswith(_TRANSFORMERS):
            raise InputError(f"The name {name} is taken. Give that peer another.")
        servers[name] = ServerMode(name, url, model)
    return servers


def _save_page(path: Path, report: Report, rows: Sequence[Row]) -> None:
    from forerun.bench.page import page

    write_atomically(path, page(report, rows).encode(errors="replace"))


def _show(report: Report) -> None:
    screen = console(stderr=False)
    for label, text in setting(report):
        screen.print(printable(f"{label}: {text}"), soft_wrap=True)
    for table in tables(report):
        screen.print("", table.for_terminal(), sep="\n")
    screen.print(printable("\n".join(["", *advice(report)])), soft_wrap=True)


def _check_texts(report: Report, config: EngineConfig) -> None:
    differing = ", ".join(map(str, report.differing()))
    if differing and config.speculation.verification == "rejection":
        notice("Texts differ, as they may: rejection sampling keeps the distribution but not the text.")
    elif differing:
        raise GenerationError(
            f"The text was not always plain decoding's, for the rows with these ids: {differing}. "
            "Only the reference back end may do that; on any other it is a bug, so please report it."
        )
