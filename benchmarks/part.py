"""A part of the benchmarks, and the units of which it consists."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.models import short_name
from benchmarks.settings import Settings

Figures = dict[str, Any]
"""What one unit measured, as JSON."""


@dataclass(frozen=True)
class Unit:
    """What one process measures, such as one model at one width."""

    model: str
    variant: str
    measure: Callable[[Settings, str], Figures]
    """Is given the model. It must be picklable."""
    needs_llama_cpp: bool = False

    @property
    def name(self) -> str:
        return f"{short_name(self.model)}, {self.variant}"


Results = Sequence[tuple[Unit, Figures | None]]
"""Each unit of a part, with its figures if it has been measured."""


@dataclass(frozen=True)
class Part:
    name: str
    units: Sequence[Unit]
    tables: Mapping[str, Callable[[Results], str]]
    """What stands between the markers of each name in the manual."""
