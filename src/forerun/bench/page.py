"""A benchmark as one HTML page that needs no other file."""

import base64
from collections.abc import Sequence
from importlib import resources

from jinja2 import Environment, StrictUndefined

from forerun.bench.advice import advice, setting
from forerun.bench.plots import plots
from forerun.bench.report import Report
from forerun.bench.tables import tables
from forerun.files import Row

_PROMPT_LENGTH = 300


def page(report: Report, rows: Sequence[Row]) -> str:
    """`rows` are the main trial's. The page shows how each prompt begins."""
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.from_string(source).render(
        report=report,
        setting=setting(report),
        advice=advice(report),
        plots=[(plot.title, base64.b64encode(plot.svg).decode()) for plot in plots(report)],
        tables=tables(report),
        prompts=[(row.id, row.task, _opening(row)) for row in rows],
    )


def _opening(row: Row) -> str:
    text = str(row.conversation()[-1].get("content"))
    return text if len(text) <= _PROMPT_LENGTH else text[:_PROMPT_LENGTH] + "…"
