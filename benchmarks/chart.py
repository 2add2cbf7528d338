"""The headline as a chart."""

import io

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.models import short_name
from benchmarks.part import Results
from benchmarks.tables import MISSING, number

_ENGINES = {"default": ("Forerun", "#0b8a5f"), "plain": ("Forerun, plain", "#9aa2b0")}
_ENGINES |= {"llama_cpp": ("llama.cpp at its best", "#d97706")}
_BAR = 0.27


def speed_chart(results: Results) -> str:
    """A panel for each width. The models' speeds lie far apart, so each has a scale of its own: its plain decoding."""
    widths = list(dict.fromkeys(unit.variant for unit, _ in results))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}):
        figure = Figure(figsize=(9, 4.8), layout="constrained")
        panels = figure.subplots(1, len(widths), sharex=True, sharey=True, squeeze=False)[0]
        for axes, width in zip(panels, widths, strict=True):
            _draw(axes, [(unit, figures) for unit, figures in results if unit.variant == width])
            axes.set_title(width, loc="left")
        panels[0].set_xlim(0, max(panels[0].get_xlim()[1], 1) * 1.06)
        bars = {bar.get_label(): bar for axes in panels for bar in axes.containers}
        if bars:
            figure.legend(bars.values(), bars, loc="outside upper right", ncols=len(bars), frameon=False)
        figure.supxlabel("Tokens a second. Each model's bars are drawn relative to its plain decoding.", size=10)
        figure.savefig(svg := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _draw(axes: Axes, results: Results) -> None:
    for row, (_, figures) in enumerate(results):
        if not figures or not (plain := figures["plain"]["tokens_per_second"]):
            axes.text(0.02, row, MISSING, va="center", color="#7b8494")
            continue
        for place, (key, (label, color)) in enumerate(_ENGINES.items()):
            if speed := figures[key] and figures[key]["tokens_per_second"]:
                bar = axes.barh(row + (place - 1) * _BAR, speed / plain, _BAR, color=color, label=label)
                axes.bar_label(bar, [number(speed)], padding=3, size=8)
    axes.set_yticks(range(len(results)), [short_name(unit.model) for unit, _ in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
