"""A benchmark's results, as a table for a terminal and as JSON."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from forerun.bench.machine import Machine, peak_memory_bytes
from forerun.bench.runs import Mode, Run
from forerun.bench.summary import Summary, first_token_seconds

FORMAT = "forerun.bench"
VERSION = 1

_COLUMNS: dict[str, Callable[[Summary], str]] = {
    "Tokens\n/s": lambda each: _figure(each.tokens_per_second, "{:.1f}"),
    "Speed\n-up": lambda each: _figure(each.speed_up, "{:.2f}x"),
    "Range": lambda each: _range([value for value in each.speed_up_by_repeat if value is not None]),
    "Accepted": lambda each: _figure(each.acceptance, "{:.0%}"),
    "Tokens\n/pass": lambda each: _figure(each.tokens_per_pass, "{:.2f}"),
    "First\ntoken": lambda each: _figure(each.first_token_seconds, "{:.2f} s"),
    "Ratio": lambda each: _figure(each.first_token_ratio, "{:.2f}"),
    "Same\ntext": lambda each: "NO" if each.differing else "yes",
}


def table(summaries: Sequence[Summary]) -> Table:
    """A line for each mode under each task, within 80 columns. Repeats add the range of the speed-up."""
    columns = dict(_COLUMNS)
    if len(summaries[0].speed_up_by_repeat) == 1:
        del columns["Range"]
    lines = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in columns:
        lines.add_column(heading, justify="right", no_wrap=True)
    for task, group in itertools.groupby(summaries, key=lambda summary: summary.task):
        lines.add_row(Text("all tasks" if task is None else "".join(filter(str.isprintable, task)), style="bold"))
        for each in group:
            cells = (cell(each) for cell in columns.values())
            lines.add_row(Text(f"  {each.mode}"), *cells, style="red" if each.differing else None)
    return lines


def document(modes: Mapping[str, Mode], runs: Sequence[Run], summaries: Sequence[Summary]) -> dict[str, Any]:
    """Everything measured, ready for `json.dumps`. It holds no prompt and no answer."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": dataclasses.asdict(Machine.here()),
        "peak_memory_bytes": peak_memory_bytes(),
        "batch_size": len(runs[0].rows),
        "repeats": runs[-1].repeat + 1,
        "baseline": summaries[0].mode,
        "modes": {
            name: {
                "engine": dataclasses.asdict(mode.llm.engine.config),
                "worker": dataclasses.asdict(mode.llm.engine.info),
                "sampling": dataclasses.asdict(mode.params),
            }
            for name, mode in modes.items()
        },
        "summaries": [dataclasses.asdict(summary) for summary in summaries],
        "requests": [
            {
                "mode": run.mode,
                "repeat": run.repeat,
                "batch": run.batch,
                "id": row.id,
                "task": row.task,
                "prompt_tokens": len(output.prompt_token_ids),
                "tokens": len(output.outputs[0].token_ids),
                "first_token_seconds": first_token_seconds([output]),
                "seconds": (output.metrics.finished_time or 0.0) - output.metrics.arrival_time,
                "drafted": output.speculation.drafted,
                "accepted": output.speculation.accepted,
                "passes": output.speculation.passes,
            }
            for run in runs
            for row, output in zip(run.rows, run.outputs, strict=True)
        ],
    }


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _range(values: list[float]) -> str:
    return f"{min(values):.2f}-{max(values):.2f}" if values and min(values) < max(values) else "-"
