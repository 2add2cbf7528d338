"""Does speculation ever lose? These models have cheap passes and no sibling, and these texts are hard to guess."""

import dataclasses
from pathlib import Path

from benchmarks.models import GRANITE, OLMO, load, short_name
from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.settings import Settings
from benchmarks.tables import MISSING, number, table, with_range, worst_task
from benchmarks.timing import DEFAULT, PLAIN, gain, prompts_by_repeat, replies, time_modes
from forerun.bench import EngineMode, read_workload

OTHER_SCRIPTS = Path(__file__).with_name("other_scripts.jsonl")
SHORT_TOKENS = 8


def measure(settings: Settings, model: str) -> Figures:
    """The ratios lie near 1, so plain decoding writes each whole answer too."""
    workload, others = prompts_by_repeat(settings, model), read_workload(OTHER_SCRIPTS)
    cases = {
        "tasks": (workload, settings.greedy),
        **{
            language: ([[row for row in others if row.task == language]] * settings.repeats, settings.greedy)
            for language in ("chinese", "russian")
        },
        "short": (workload, dataclasses.replace(settings.greedy, max_tokens=SHORT_TOKENS)),
    }
    with load(settings, model, "int4") as llm:
        modes = {PLAIN: EngineMode(llm, speculate=False), DEFAULT: EngineMode(llm)}
        runs = {name: time_modes(modes, *case) for name, case in cases.items()}
    every = [run for own in runs.values() for run in own]
    plain, default = (sum(reply.first - reply.asked for reply in replies(every, mode)) for mode in (PLAIN, DEFAULT))
    return {name: gain(own, DEFAULT) for name, own in runs.items()} | {"first_token_ratio": default / plain}


def _table(results: Results) -> str:
    rows = {
        "All tasks": lambda figures: with_range(figures["tasks"]),
        "The worst task": lambda figures: worst_task(figures["tasks"]),
        "Chinese": lambda figures: with_range(figures["chinese"]),
        "Russian": lambda figures: with_range(figures["russian"]),
        f"Answers of {SHORT_TOKENS} tokens": lambda figures: with_range(figures["short"]),
        "Time to the first token": lambda figures: number(figures["first_token_ratio"]),
    }
    return table(
        ["Over plain, in int4", *(short_name(unit.model) for unit, _ in results)],
        [[name, *(cell(figures) if figures else MISSING for _, figures in results)] for name, cell in rows.items()],
    )


PART = Part("least", [Unit(model, "int4", measure) for model in (OLMO, GRANITE)], {"least": _table})
