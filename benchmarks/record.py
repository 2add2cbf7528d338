"""The JSON file: the figures of one machine under one set of settings."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.part import Figures, Part, Results
from forerun.bench.machine import Machine
from forerun.errors import InputError
from forerun.files.atomic import write_atomically
from forerun.ops.cpu import CpuOps
from forerun.ops.threads import available_threads

FORMAT = 1
_DIGITS = 5


@dataclass
class Record:
    hardware: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, dict[str, Figures]] = field(default_factory=dict)
    """By the names of the part and the unit."""

    @classmethod
    def read(cls, path: Path) -> "Record":
        """Empty if there is no file."""
        if not path.exists():
            return cls()
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] == FORMAT:
                return cls(*(dict(stored[each.name]) for each in dataclasses.fields(cls)))
        except (ValueError, LookupError, TypeError):
            pass
        raise InputError(f"{path} holds no figures of format {FORMAT}. Remove it, or name another file with --output.")

    def write(self, path: Path) -> None:
        exact = json.dumps({"format": FORMAT, **dataclasses.asdict(self)})
        rounded = json.loads(exact, parse_float=lambda number: float(f"{float(number):.{_DIGITS}g}"))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, (json.dumps(rounded, indent=1) + "\n").encode())

    def results(self, part: Part) -> Results:
        return [(unit, self.parts.get(part.name, {}).get(unit.name)) for unit in part.units]


def hardware_here() -> dict[str, Any]:
    """Memory is rounded, since the kernel's own share of it varies from one boot to the next."""
    machine = Machine.here()
    return {
        "processor": machine.processor,
        "cores": machine.cores,
        "threads": available_threads(),
        "kernels": CpuOps(threads=1).isa,
        "memory_gib": round(machine.memory_bytes / 2**30),
        "system": machine.system,
    }
