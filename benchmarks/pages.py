"""Writes the figures into the manual, between each `<!-- figures: NAME -->` and the next `<!-- /figures -->`."""

import re
from pathlib import Path

from benchmarks.chart import speed_chart
from benchmarks.parts import PARTS, headline
from benchmarks.record import Record
from benchmarks.settings import ROOT
from forerun.errors import InputError

FIGURES = ROOT / "benchmarks/figures.json"
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
CHART = ROOT / "docs/images/speed.svg"
MARKED = re.compile(r"(<!-- figures: (\S+) -->).*?(<!-- /figures -->)", re.DOTALL)


def blocks(record: Record) -> dict[str, str]:
    """What stands between the markers of each name."""
    found = {name: render(record.results(part)) for part in PARTS for name, render in part.tables.items()}
    return found | {"headline": f"{found['headline']}\n\n{_conditions(record)}"}


def rendered(page: Path, record: Record) -> str:
    known = blocks(record)

    def fill(marked: re.Match[str]) -> str:
        opening, name, closing = marked.groups()
        if name not in known:
            raise InputError(f"{page} asks for the figures {name!r}, which no part has. Correct its marker.")
        return f"{opening}\n{known[name]}\n{closing}"

    return MARKED.sub(fill, page.read_text(encoding="utf-8"))


def chart(record: Record) -> str:
    return speed_chart(record.results(headline.PART))


def write(record: Record) -> None:
    for page in PAGES:
        page.write_text(rendered(page, record), encoding="utf-8")
    CHART.write_text(chart(record), encoding="utf-8")


def report(record: Record) -> str:
    """The tables of the parts that have figures, for the terminal."""
    known = blocks(record)
    names = [name for part in PARTS if record.parts.get(part.name) for name in part.tables]
    return "\n\n".join(f"{name}\n\n{known[name]}" for name in names)


def _conditions(record: Record) -> str:
    if not record.parts.get(headline.PART.name):
        return "`make benchmarks` has not measured these yet."
    machine, settings = record.hardware, record.settings
    version = str(settings["llama_cpp"]).partition(" (")[0]  # its commit stays in the JSON file
    peer = f"Four bits are a Q4_K_M file, and llama.cpp is version {version}."
    return (
        f"Measured on {machine['threads']} threads ({machine['processor']}) with the `{machine['kernels']}` "
        f"kernels and {machine['memory_gib']} GiB: greedy answers of up to {settings['tokens']} tokens to the "
        f"{settings['prompts']} prompts, one at a time. Brackets hold the range of {settings['repeats']} repeats. "
        + (peer if settings["llama_cpp"] else "Four bits are `--quantization int4`.")
    )
