"""Figures as Markdown."""

from collections.abc import Callable, Iterable, Sequence

from benchmarks.models import short_name
from benchmarks.part import Figures, Results

MISSING = "not measured"
_DASH = "\N{EN DASH}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A row may end early."""
    lines = ["| " + " | ".join(row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def unit_table(header: Sequence[str], results: Results, cells: Callable[[Figures], Sequence[str]]) -> str:
    """A row for each unit. The first two columns have its model and its variant."""
    rows = [
        [short_name(unit.model), unit.variant, *(cells(figures) if figures else [MISSING])] for unit, figures in results
    ]
    return table(header, rows)


def number(value: float | None) -> str:
    """To three digits, or to the unit if it has more."""
    if value is None:
        return MISSING
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def with_range(gain: Figures | None) -> str:
    """A speed-up, and the least and the most of its repeats."""
    if gain is None or len(repeats := gain["by_repeat"]) < 2:
        return number(gain and gain["speed_up"])
    return f"{number(gain['speed_up'])} ({number(min(repeats))}{_DASH}{number(max(repeats))})"


def worst_task(gain: Figures) -> str:
    if not (tasks := gain["by_task"]):
        return MISSING
    task = min(tasks, key=tasks.get)
    return f"{number(tasks[task])}, {task}"
