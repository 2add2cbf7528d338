"""A benchmark's charts, as SVG."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from forerun.bench.report import CONTROL, PLAIN, Report, Result
from forerun.bench.summary import Summary
from forerun.bench.tables import shortened

_OWN = ("#0b8a5f", "#2563d9", "#9340c9", "#0e9bb5", "#5b8c14")
_PEERS = ("#d97706", "#c2410c", "#e0b252", "#9f1239", "#8a6a4a", "#f08c8c")
_GREYS = {PLAIN: "#7b8494", CONTROL: "#b6bcc7"}
_LABEL_LENGTH = 24


class Plot(NamedTuple):
    title: str
    svg: bytes


def plots(report: Report) -> list[Plot]:
    found = [_plot("Decoding speed by task", lambda axes: _bars(axes, report))]
    if report.temperatures:
        results = sorted([report.main, *report.temperatures], key=lambda result: result.temperature)
        line = _Line("Temperature", lambda result: result.temperature, "Speed-up", lambda each: each.speed_up)
        found.append(_plot("Speed-up by temperature", lambda axes: _lines(axes, report, results, line)))
    if report.clients:
        batches = sorted([report.main, *report.clients], key=lambda result: result.clients)
        load = _Line("Clients", lambda result: result.clients, "All tokens a second", lambda each: each.throughput)
        found.append(_plot("Throughput by clients", lambda axes: _lines(axes, report, batches, load)))
    return found


class _Line(NamedTuple):
    across: str
    x: Callable[[Result], float]
    up: str
    y: Callable[[Summary], float | None]


def _plot(title: str, draw: Callable[[Axes], None]) -> Plot:
    # Labels are the user's words: they are never read as maths, and the browser's fonts draw them.
    style = {
        "text.parse_math": False,
        "text.usetex": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "",
        "font.size": 10,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9, 3.6), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        axes.set_axisbelow(True)
        figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return Plot(title, svg.getvalue())


def _bars(axes: Axes, report: Report) -> None:
    """A whisker spans the repeats, and a label is the speed-up."""
    summaries, width = report.main.summaries, 0.84 / len(report.modes)
    tasks = list(dict.fromkeys(summary.task for summary in summaries))
    for place, (mode, color) in enumerate(_colors(report).items()):
        own = [summary for summary in summaries if summary.mode == mode]
        across = [tasks.index(summary.task) + (place + 0.5) * width - 0.42 for summary in own]
        axes.bar(across, [each.tokens_per_second or 0 for each in own], width, color=color, label=_label(mode))
        for x, each in zip(across, own, strict=True):
            if mode != PLAIN and each.tokens_per_second and each.speed_up:
                ends = [(value or 0) * each.tokens_per_second / each.speed_up for value in each.speed_up_by_repeat]
                axes.vlines(x, min(ends), max(ends), color="#1b2230", linewidth=1)
                upright = len(tasks) * len(report.modes) > 24
                text = f" {each.speed_up:.1f}x"
                axes.text(x, max(ends), text, ha="center", va="bottom", size=8, rotation=90 * upright)
    axes.set_xticks(range(len(tasks)), [_label("all" if task is None else task) for task in tasks])
    axes.set_ylabel("Tokens a second")
    axes.margins(x=0.01, y=0.12)


def _lines(axes: Axes, report: Report, results: Sequence[Result], line: _Line) -> None:
    for mode, color in _colors(report).items():
        points = [(line.x(each), line.y(each.overall[mode]) or 0) for each in results if mode in each.overall]
        if len(points) > 1:
            axes.plot(*zip(*points, strict=True), marker="o", color=color, label=_label(mode))
    axes.set_xticks([line.x(result) for result in results])
    axes.set_xlabel(line.across)
    axes.set_ylabel(line.up)
    axes.margins(y=0.15)


def _colors(report: Report) -> dict[str, str]:
    own = [mode.name for mode in report.modes if not mode.peer and mode.name not in _GREYS]
    peers = [mode.name for mode in report.modes if mode.peer]
    colors = {name: _OWN[place % len(_OWN)] for place, name in enumerate(own)}
    colors |= {name: _PEERS[place % len(_PEERS)] for place, name in enumerate(peers)} | _GREYS
    return {mode.name: colors[mode.name] for mode in report.modes}


def _label(text: str) -> str:
    """A legend would skip a label that begins with an underscore."""
    text = shortened(text, _LABEL_LENGTH)
    return f" {text}" if text.startswith("_") else text
