"""What a benchmark is to measure. Nothing here imports torch."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forerun.bench.mode import Question
from forerun.bench.runs import checked_questions
from forerun.config import EngineConfig, SamplingParams
from forerun.config.counts import DeviceDefault
from forerun.files import Row


@dataclass(frozen=True)
class Trial:
    """Prompts that the modes take turns at."""

    rows: Sequence[Row]
    params: SamplingParams
    clients: int = 1
    """How many prompts are asked at once."""
    repeats: int = 1


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    main: Trial
    temperatures: Sequence[Trial] = ()
    clients: Sequence[Trial] = ()
    """The two sweeps, in which only the fastest drafter takes part."""
    drafters: Sequence[str] | None = None
    """Values of `speculative_model` beside the engine's own. By default, those that need no download."""
    raw: bool = False
    control: bool = False
    memory: bool = True
    transformers: bool = False

    def check_prompts(self, checks: Sequence[Callable[[Question], object]]) -> None:
        for trial in (self.main, *self.temperatures, *self.clients):
            checked_questions(trial.rows, trial.params, self.raw, checks)


def with_drafter(config: EngineConfig, drafter: str | None) -> EngineConfig:
    """The same engine with another `speculative_model`, and the other speculative settings at their defaults."""
    defaults = {
        field.name: field.default
        for field in dataclasses.fields(config)
        if field.name.startswith(("speculative", "num_speculative", "learn"))
    }
    return dataclasses.replace(config, **defaults | {"speculative_model": drafter})  # type: ignore[arg-type]


def engine_flags(config: EngineConfig) -> list[str]:
    """The words that give a command these settings."""
    flags = []
    for field in dataclasses.fields(config):
        value, flag = getattr(config, field.name), field.name.replace("_", "-")
        given = value is not field.default if isinstance(field.default, DeviceDefault) else value != field.default
        if field.name in ("model", "seed") or not field.repr or not given:
            continue
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [
                f"--{flag}",
                json.dumps(value) if isinstance(value, dict) else str("none" if value is None else value),
            ]
    return flags
