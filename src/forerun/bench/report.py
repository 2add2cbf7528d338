"""All that a benchmark found, and its JSON. It holds no prompt and no answer."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from forerun.bench.costs import Gains, StepCosts
from forerun.bench.machine import Machine
from forerun.bench.runs import Run
from forerun.bench.summary import Summary
from forerun.errors import InputError
from forerun.files.encoding import decode
from forerun.paging.layout import CacheSizes, pages_for

FORMAT = "forerun.bench"
VERSION = 1
PLAIN = "plain"
CONTROL = "control"
INTERRUPTED = "The run was interrupted."


@dataclass(frozen=True, kw_only=True)
class Entrant:
    """A mode that took part. A peer has only a name and a description."""

    name: str
    description: str
    peer: bool = False
    flags: list[str] = dataclasses.field(default_factory=list)
    """The flags that make `forerun serve` or `generate` decode as this mode did."""
    peak_memory_bytes: int | None = None


@dataclass(frozen=True)
class Timing:
    """One request."""

    mode: str
    repeat: int
    id: str | int
    task: str | None
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    first_token_seconds: float
    seconds: float

    @classmethod
    def of(cls, run: Run) -> list[Self]:
        timings = []
        for row, reply in zip(run.rows, run.replies, strict=True):
            counts = reply.prompt_tokens, reply.cached_tokens, reply.tokens
            times = reply.first - reply.asked, reply.last - reply.asked
            timings.append(cls(run.mode, run.repeat, row.id, row.task, *counts, *times))
        return timings


@dataclass(frozen=True, kw_only=True)
class Result:
    """The settings and the figures of one trial."""

    temperature: float
    max_tokens: int | None
    clients: int
    repeats: int
    summaries: list[Summary]
    requests: list[Timing]

    @property
    def overall(self) -> dict[str, Summary]:
        return {summary.mode: summary for summary in self.summaries if summary.task is None}

    def __str__(self) -> str:
        length = "" if self.max_tokens is None else f", up to {self.max_tokens} tokens each"
        return (
            f"{len({timing.id for timing in self.requests})} prompts, {self.clients} at a time{length}, "
            f"temperature {self.temperature:g}, repeats: {self.repeats}"
        )


@dataclass(frozen=True, kw_only=True)
class Replica:
    """One engine, as `forerun plan` simulates it."""

    backend: str
    pages: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    prefix_caching: bool
    costs: StepCosts
    gains: Gains | None
    window_pages: int = 0
    states: int = 0
    saved_states: int = 0
    """As in `CacheSizes`. The window is that of the `costs`."""

    @property
    def fast_prefill(self) -> bool:
        """As in `WorkerInfo`. The format records only the back end's name."""
        return self.backend == "cuda"

    def __post_init__(self) -> None:
        if min(self.pages, self.max_model_len, self.max_num_seqs, self.max_num_batched_tokens) < 1:
            raise ValueError("its sizes must be at least 1")
        window = self.costs.window
        if self.window_pages < (min(self.pages, pages_for(window) + 2) if window else 0):
            raise ValueError("its window pages must hold a window")
        if min(self.states, self.saved_states) < 0:
            raise ValueError("its counts of states must not be negative")

    @property
    def cache(self) -> CacheSizes:
        return CacheSizes(self.pages, self.costs.window or None, self.window_pages, self.states, self.saved_states)

    @property
    def most_running(self) -> int:
        return min(self.max_num_seqs, self.states or self.max_num_seqs)


@dataclass(frozen=True, kw_only=True)
class Report:
    model: str
    date: str
    machine: Machine
    device: str
    bandwidth: float
    """Bytes a second of the device's memory."""
    memory_bytes: int
    """Of the device."""
    pass_bytes: int
    pass_flops: int
    engine: dict[str, Any]
    sampling: dict[str, Any]
    modes: list[Entrant]
    best: str
    """The fastest of Forerun's speculative modes, whose gains the replica has."""
    main: Result
    temperatures: list[Result]
    clients: list[Result]
    replica: Replica
    gaps: list[str] = dataclasses.field(default_factory=list)
    """Why anything that was asked for is missing."""

    def mode(self, name: str) -> Entrant:
        return next(mode for mode in self.modes if mode.name == name)

    def bandwidth_share(self, summary: Summary) -> float | None:
        """How much of the bandwidth went to reading the target's weights. It is known for one prompt at a time."""
        if self.main.clients > 1 or not (summary.tokens_per_second and summary.tokens_per_pass):
            return None
        return summary.tokens_per_second / summary.tokens_per_pass * self.pass_bytes / self.bandwidth

    @property
    def card(self) -> str | None:
        """The GPU that the benchmark ran on, if any."""
        return None if self.device == "cpu" else self.device

    def differing(self) -> list[str | int]:
        """Ids of the rows for which one of Forerun's own modes ever wrote another text than plain decoding."""
        summaries = [each for result in (self.main, *self.temperatures, *self.clients) for each in result.summaries]
        return list(dict.fromkeys(row for each in summaries if not self.mode(each.mode).peer for row in each.differing))

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION} | dataclasses.asdict(self), indent=1) + "\n"


def read_report(path: Path, encoding: str | None = None) -> Report:

    way_out = "Write one with: forerun bench MODEL --output FILE"
    try:
        document = json.loads(decode(path.read_bytes(), str(path), encoding))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. {way_out}") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}), so it is no benchmark. {way_out}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a benchmark of Forerun's. {way_out}")
    if document.get("version") != VERSION:
        raise InputError(
            f"{path} has version {document.get('version')!r:.20} of the format, but this Forerun reads {VERSION}. "
            "Upgrade Forerun, or run the benchmark again."
        )
    try:
        return TypeAdapter(Report).validate_python(document)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"{path} is damaged at {'.'.join(map(str, fault['loc']))}: {fault['msg']}. {way_out}"
        ) from None
