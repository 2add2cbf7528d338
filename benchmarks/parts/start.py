"""How long does a new process take to its first token, and how much memory?"""

import time
from functools import partial

from benchmarks.first_token import first_token
from benchmarks.models import SMOL_1_7B, engine_arguments, weights_at
from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.processes import empty_cache, in_new_process
from benchmarks.settings import Settings
from benchmarks.tables import number, unit_table


def measure(settings: Settings, model: str, bits: int) -> Figures:
    """The first start packs the weights and stores them, and the second maps what it stored."""
    arguments = engine_arguments(settings, model, weights_at(settings, bits))
    first_token(arguments, time.time())  # downloads what is missing
    with empty_cache(settings.scratch):
        return {name: in_new_process(first_token, arguments, time.time()) for name in ("first", "second")}


def _table(results: Results) -> str:
    def cells(figures: Figures) -> list[str]:
        return [number(figures[start][key]) for start in ("first", "second") for key in ("seconds", "peak_mb")]

    return unit_table(["Model", "Weights", "First start, s", "Peak MB", "Second start, s", "Peak MB"], results, cells)


PART = Part(
    "start", [Unit(SMOL_1_7B, f"{bits} bits", partial(measure, bits=bits)) for bits in (16, 4)], {"start": _table}
)
