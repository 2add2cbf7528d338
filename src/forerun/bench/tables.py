"""A benchmark's figures as tables of text, which the terminal and the page both show."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich import box
from rich.table import Table as RichTable
from rich.text import Text

from forerun.bench.report import Report, Result
from forerun.bench.summary import Latency, Summary

_Columns = Mapping[str, Callable[[Summary], str]]
_LABEL_LENGTH = 60


class Line(NamedTuple):
    label: str
    cells: Sequence[str] = ()
    """None at all under the label of a group."""


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    lines: list[Line]

    def for_terminal(self) -> RichTable:
        """Within 80 columns, unless a label is long."""
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        table.add_column(Text(self.title), overflow="fold")
        for heading in self.headings:
            table.add_column(Text(heading), justify="right", no_wrap=True)
        grouped = not self.lines[0].cells
        for label, cells in self.lines:
            label = shortened(label, _LABEL_LENGTH)
            first = Text("  " * grouped + label) if cells else Text(label, style="bold")
            table.add_row(first, *map(Text, cells), style="red" if "NO" in cells else None)
        return table


def shortened(label: str, length: int) -> str:
    """A user's word, on one line and with nothing that commands a terminal."""
    label = "".join(filter(str.isprintable, label))
    return label if len(label) <= length else label[: length - 1] + "…"


def tables(report: Report) -> list[Table]:
    peers = {mode.name for mode in report.modes if mode.peer}
    found = [speeds(report.main.summaries, peers), _latencies(report.main), _resources(report)]
    if report.temperatures:
        results = sorted([report.main, *report.temperatures], key=lambda result: result.temperature)
        groups = {f"temperature {result.temperature:g}": result for result in results}
        found.append(_sweep("By temperature", groups, report, _speed_columns(peers)))
    if report.clients:
        results = sorted([report.main, *report.clients], key=lambda result: result.clients)
        groups = {f"{result.clients} at a time": result for result in results}
        found.append(_sweep("By clients", groups, report, _THROUGHPUT | {"Same\ntext": _same_text(peers)}))
    return found


def speeds(summaries: Sequence[Summary], peers: set[str] | None = None) -> Table:
    """Repeats add the range of the speed-up."""
    columns = _speed_columns(peers or set())
    if len(summaries[0].speed_up_by_repeat) > 1:
        first, second, *rest = columns.items()
        columns = dict([first, second, ("Range", _range), *rest])
    return _grouped("Decoding", _by_task(summaries), columns)


def _speed_columns(peers: set[str]) -> _Columns:
    return {
        "Tokens\n/s": lambda each: _figure(each.tokens_per_second, "{:.1f}"),
        "Speed\n-up": lambda each: _figure(each.speed_up, "{:.2f}x"),
        "Accepted": lambda each: _figure(each.acceptance, "{:.0%}"),
        "Tokens\n/pass": lambda each: _figure(each.tokens_per_pass, "{:.2f}"),
        "Same\ntext": _same_text(peers),
    }


_THROUGHPUT: dict[str, Callable[[Summary], str]] = {
    "All tokens\n/s": lambda each: _figure(each.throughput, "{:.1f}"),
    "Ratio": lambda each: _figure(each.throughput_ratio, "{:.2f}x"),
    "Prompts\n/hour": lambda each: _figure(each.prompts_per_hour, "{:,.0f}"),
    "First\ntoken, s": lambda each: _latency(each.first_token, "median"),
    "Per token\nms": lambda each: _latency(each.per_token, "median", 1000),
}


def _latencies(result: Result) -> Table:
    columns: _Columns = {
        "First token\nmedian, s": lambda each: _latency(each.first_token, "median"),
        "p99, s": lambda each: _latency(each.first_token, "p99"),
        "Ratio of\nmeans": lambda each: _figure(each.first_token_ratio, "{:.2f}"),
        "Per token\nmedian, ms": lambda each: _latency(each.per_token, "median", 1000),
        "p99, ms": lambda each: _latency(each.per_token, "p99", 1000),
    }
    return _grouped("Latency", _by_task(result.summaries), columns)


def _resources(report: Report) -> Table:
    def memory(summary: Summary) -> str:
        peak = report.mode(summary.mode).peak_memory_bytes
        return _figure(None if peak is None else peak / 1e9, "{:.2f}")

    columns: _Columns = {
        **{heading: _THROUGHPUT[heading] for heading in list(_THROUGHPUT)[:3]},
        "Peak memory\nGB": memory,
        "Share of\nbandwidth": lambda each: _figure(report.bandwidth_share(each), "{:.0%}"),
    }
    lines = [_line(summary, columns) for summary in report.main.overall.values()]
    return Table("With the prompts", list(columns), lines)


def _sweep(title: str, results: Mapping[str, Result], report: Report, columns: _Columns) -> Table:
    swept = {mode for result in results.values() if result is not report.main for mode in result.overall}
    groups = {label: [s for s in result.overall.values() if s.mode in swept] for label, result in results.items()}
    return _grouped(title, list(groups.items()), columns)


def _by_task(summaries: Sequence[Summary]) -> list[tuple[str, list[Summary]]]:
    groups = itertools.groupby(summaries, key=lambda summary: summary.task)
    return [("all tasks" if task is None else task, list(group)) for task, group in groups]


def _grouped(title: str, groups: Sequence[tuple[str, Sequence[Summary]]], columns: _Columns) -> Table:
    lines = []
    for label, summaries in groups:
        lines += [Line(label), *(_line(summary, columns) for summary in summaries)]
    return Table(title, list(columns), lines)


def _line(summary: Summary, columns: _Columns) -> Line:
    return Line(summary.mode, [cell(summary) for cell in columns.values()])


def _same_text(peers: set[str]) -> Callable[[Summary], str]:
    """Another engine rounds differently, so its other text is no fault."""
    return lambda each: "yes" if not each.differing else f"{len(each.differing)} not" if each.mode in peers else "NO"


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _latency(latency: Latency | None, figure: str, scale: int = 1) -> str:
    return "-" if latency is None else f"{scale * getattr(latency, figure):.{2 if scale == 1 else 1}f}"


def _range(summary: Summary) -> str:
    values = [value for value in summary.speed_up_by_repeat if value is not None]
    return f"{min(values):.2f}-{max(values):.2f}" if values and min(values) < max(values) else "-"
