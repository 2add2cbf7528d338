"""`forerun plan`: the replicas and the yearly cost of a load, with and without speculation."""

import dataclasses
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from forerun.bench.planning.basis import Basis, estimated, measured
from forerun.bench.planning.capacity import Demand, Fleet, size_fleet
from forerun.bench.planning.simulation import Lengths
from forerun.bench.report import Report, read_report
from forerun.bench.tables import Line, Table
from forerun.cli.options import Encoding, require_file
from forerun.cli.terminal import console, printable, staged_progress
from forerun.config import EngineConfig
from forerun.errors import InputError
from forerun.files.atomic import write_atomically
from forerun.files.destinations import check_destination

_FORMAT = {"format": "forerun.plan", "version": 1}
_MODES = {"plain": False, "speculative": True}
_SCALES = {"k": 1e3, "m": 1e6, "b": 1e9}
_FIGURES: dict[str, Callable[[Fleet], str]] = {
    "Replicas": lambda fleet: f"{fleet.replicas:,}",
    "Cost a year": lambda fleet: f"{fleet.yearly_cost:,.0f}",
    "Tokens/s a replica, at most": lambda fleet: f"{fleet.capacity:,.1f}",
    "At the peak: first token, median": lambda fleet: f"{fleet.at_peak.first_token.median:.2f} s",
    "  p99": lambda fleet: f"{fleet.at_peak.first_token.p99:.2f} s",
    "  per token, median": lambda fleet: f"{1000 * x.median:.1f} ms" if (x := fleet.at_peak.per_token) else "-",
    "  p99 ": lambda fleet: f"{1000 * x.p99:.1f} ms" if (x := fleet.at_peak.per_token) else "-",
}


def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A benchmark's JSON; or a model, to estimate.")],
    tokens_per_day: Annotated[str, typer.Option(metavar="N", help="Tokens of answers a day, such as 800k, 50M or 1B.")],
    price_per_hour: Annotated[
        float, typer.Option(help="The price of one replica with all its devices, in any currency.")
    ],
    peak_factor: Annotated[float, typer.Option(help="The busiest time's rate over the mean.")] = 2.0,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, help="The mean length of a prompt. Each varies by up to half either way.")
    ] = 200,
    answer_tokens: Annotated[
        int, typer.Option(min=1, help="The mean length of an answer. Each varies by up to half either way.")
    ] = 200,
    shared_tokens: Annotated[
        int, typer.Option(min=0, help="How much of each prompt is a common opening, which the prefix cache keeps.")
    ] = 0,
    first_token_limit: Annotated[float, typer.Option(help="Seconds to the first token, at p99.")] = 10.0,
    token_limit: Annotated[
        float | None, typer.Option(help="A request's mean seconds for each later token, at p99 over requests.")
    ] = None,
    benchmark: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A benchmark's JSON, for its machine and any costs of MODEL.")
    ] = None,
    encoding: Encoding = None,
    hardware: Annotated[
        str | None,
        typer.Option(help="Estimate for h200, h100, a100 (80 GB), l40s or l4; or give one GPU's GB,GB/s,TFLOP/s."),
    ] = None,
    tensor_parallel_size: Annotated[
        int | None,
        typer.Option(
            min=1, help="Estimate: devices in a replica; by default 1. Sums between them are taken to be free."
        ),
    ] = None,
    quantization: Annotated[
        Literal["int8", "int4"] | None, typer.Option(help="Estimate: how the weights are quantized.")
    ] = None,
    max_num_seqs: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1024,
            help="Most requests that a replica runs at once; by default the benchmark's or the device's.",
        ),
    ] = None,
    acceptance: Annotated[
        float | None, typer.Option(help="Estimate: the chance that each guess of a chain is right; by default 0.7.")
    ] = None,
    draft_cost: Annotated[
        float | None,
        typer.Option(
            help="Estimate: a level of guesses, as a share of a plain step; by default 0.1. The drafter's memory is "
            "not counted."
        ),
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the plan here, as JSON.")] = None,
) -> None:
    """Work out how many replicas a load needs, and their yearly cost, with and without speculation."""
    if shared_tokens >= prompt_tokens:
        raise InputError("--shared-tokens is a part of --prompt-tokens, so it must be less.")
    demand = Demand(
        tokens_per_day=_count(tokens_per_day),
        peak_factor=_within("--peak-factor", peak_factor, 1, 1e6),
        lengths=Lengths(prompt_tokens, answer_tokens, shared_tokens),
        first_token_limit=_within("--first-token-limit", first_token_limit, 1e-3, 1e6),
        token_limit=None if token_limit is None else _within("--token-limit", token_limit, 1e-6, 1e6),
        price_per_hour=_within("--price-per-hour", price_per_hour, 0, 1e12),
    )
    guessing = _given(
        acceptance=acceptance and _within("--acceptance", acceptance, 0, 1),
        cost=draft_cost and _within("--draft-cost", draft_cost, 0, 10),
    )
    report, model = _subject(model, benchmark, encoding, hardware, output)
    engine = _given(tensor_parallel_size=tensor_parallel_size, quantization=quantization)
    if report is not None and model == report.model and hardware is None and not (engine or guessing):
        basis = measured(report, max_num_seqs)
    else:
        config = _config(model, report, engine | _given(max_num_seqs=max_num_seqs))
        basis = estimated(config, _machine(model, hardware, report), guessing, demand.lengths)
    fleets = _size(basis, demand)
    _show(basis.description, demand, fleets)
    if output is not None:
        _save(output, basis, demand, fleets)


def _subject(
    model: str, benchmark: Path | None, encoding: str | None, hardware: str | None, output: Path | None
) -> tuple[Report | None, str]:
    """The benchmark, if one is given in either way, and the model to plan for."""
    is_benchmark = model.lower().endswith(".json") or Path(model).is_file()
    if benchmark is not None and is_benchmark:
        raise InputError("Two benchmarks are given. Beside --benchmark, MODEL names a model.")
    if benchmark is not None and hardware is not None:
        raise InputError("--benchmark and --hardware each name a machine. Leave out one of the two.")
    path = Path(model) if is_benchmark else benchmark
    require_file(encoding, path, "--benchmark")
    report = None if path is None else read_report(path, encoding)
    if output is not None:
        check_destination(output, path)
    return report, report.model if report and is_benchmark else model


def _config(model: str, report: Report | None, changes: dict[str, Any]) -> EngineConfig:
    """An estimate for the model that was measured starts from the settings that it was measured with."""
    if report is not None and model == report.model:
        known = _given(quantization=report.engine.get("quantization"), max_num_seqs=report.replica.max_num_seqs)
        changes = known | changes
    return EngineConfig(model=model, **changes)


def _machine(model: str, hardware: str | None, report: Report | None) -> str | Report:
    if (machine := report if hardware is None else hardware) is None:
        raise InputError(
            f"Nothing says how fast {model} runs. Give --hardware for an estimate, or the JSON that "
            "`forerun bench MODEL --output FILE` writes."
        )
    return machine


def _size(basis: Basis, demand: Demand) -> dict[str, Fleet | str]:
    fleets: dict[str, Fleet | str] = {}
    with staged_progress() as progress:
        for name, speculate in _MODES.items():
            progress("Simulating", len(fleets) / len(_MODES))
            fleets[name] = size_fleet(basis.replica, speculate, demand)
    return fleets


def _save(path: Path, basis: Basis, demand: Demand, fleets: dict[str, Fleet | str]) -> None:
    found = {name: {"unmet": x} if isinstance(x, str) else dataclasses.asdict(x) for name, x in fleets.items()}
    about = {"estimate": basis.is_estimate, "basis": basis.description, "demand": dataclasses.asdict(demand)}
    write_atomically(path, json.dumps(_FORMAT | about | found, indent=1).encode() + b"\n")


def _show(basis: str, demand: Demand, fleets: dict[str, Fleet | str]) -> None:
    screen, lengths = console(stderr=False), demand.lengths
    later = "" if demand.token_limit is None else f", and later ones within {demand.token_limit:g} s on average"
    rate = format(demand.peak_rate, ".3g" if demand.peak_rate < 100 else ",.0f")
    screen.print(printable(basis))
    screen.print(
        f"Load: {rate} requests a second at the peak, of {lengths.prompt:,} tokens in and "
        f"{lengths.answer:,} out. 99% get their first token within {demand.first_token_limit:g} s{later}.\n"
    )
    lines = [
        Line(label, ["-" if isinstance(fleet, str) else figure(fleet) for fleet in fleets.values()])
        for label, figure in _FIGURES.items()
    ]
    screen.print(Table("", [name.capitalize() for name in fleets], lines).for_terminal(), "")
    for name, fleet in fleets.items():
        if isinstance(fleet, str):
            screen.print(f"No number of {name} replicas meets the limits: {fleet}.")
    plain, speculative = fleets.values()
    if isinstance(plain, Fleet) and isinstance(speculative, Fleet):
        screen.print(_verdict(plain, speculative, demand))


def _verdict(plain: Fleet, speculative: Fleet, demand: Demand) -> str:
    saved, money = plain.replicas - speculative.replicas, plain.yearly_cost - speculative.yearly_cost
    if saved > 0:
        return f"Speculation saves {saved:,} of {plain.replicas:,} replicas, and {money:,.0f} a year."
    if saved < 0:
        return f"Speculation needs {-saved:,} more than the {plain.replicas:,} plain replicas at this load."
    hint = " If answers must come at some speed, give --token-limit." if demand.token_limit is None else ""
    return f"Speculation saves no replica at this load.{hint}"


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _count(text: str) -> float:
    scale = _SCALES.get(text[-1:].lower())
    try:
        count = float(text[:-1]) * scale if scale else float(text)
    except ValueError:
        count = math.nan
    if not 1 <= count <= 1e18:
        raise InputError(f"--tokens-per-day takes a count such as 2500000, 2.5M or 1B, not {text!r}.")
    return count


def _within(flag: str, value: float, least: float, most: float) -> float:
    if not least <= value <= most:
        raise InputError(f"{flag} must be from {least:g} to {most:g}, not {value:g}.")
    return value
