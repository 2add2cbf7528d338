"""Measures units one after another, and saves each as soon as it is done."""

import shutil
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks.part import Figures, Part, Unit
from benchmarks.processes import empty_cache, in_new_process
from benchmarks.record import Record, hardware_here
from benchmarks.settings import Settings
from forerun.checkpoints.cache.folder import CacheFolder
from forerun.errors import ForerunError, InputError

Chosen = Sequence[tuple[Part, Unit]]


def resume(path: Path, settings: Settings, whole: bool, redo: bool) -> Record:
    """The saved record, if new figures may join it. Only a `whole` run may replace one, and it keeps a copy."""
    saved, new = Record.read(path), Record(hardware_here(), settings.described())
    if not saved.parts:
        return new
    if whole and (redo or saved.hardware != new.hardware):
        settings.scratch.mkdir(parents=True, exist_ok=True)
        copy = shutil.copy(path, settings.scratch / f"replaced-{path.name}")
        say(f"This run replaces the figures in {path}. A copy is in {copy}.")
        return new
    old, now = saved.hardware | saved.settings, new.hardware | new.settings
    if changes := [f"{key} was {old.get(key)!r} and is {now[key]!r}" for key in now if old.get(key) != now[key]]:
        raise InputError(
            f"New figures cannot join those in {path}: {'; '.join(changes)}. "
            "Name another file with --output, or replace them all with --redo and no part or model."
        )
    return saved


def measure_missing(chosen: Chosen, settings: Settings, record: Record, path: Path) -> list[str]:
    """Returns the units that failed. The others are measured all the same."""
    missing = [(part, unit) for part, unit in chosen if unit.name not in record.parts.get(part.name, {})]
    if saved := len(chosen) - len(missing):
        say(f"{path} already has {saved} of the {len(chosen)} measurements. --redo takes them again.")
    failed, start = [], time.monotonic()
    for number, (part, unit) in enumerate(missing, 1):
        title, began = f"{part.name}: {unit.name}", time.monotonic()
        say(f"[{number} of {len(missing)}, after {(began - start) / 60:.0f} min] {title}")
        try:
            figures = _measure(unit, settings)
        except Exception as error:
            say(str(error) if isinstance(error, ForerunError) else traceback.format_exc())
            failed.append(title)
            continue
        record.parts.setdefault(part.name, {})[unit.name] = figures | {"took_seconds": round(time.monotonic() - began)}
        record.write(path)
    return failed


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _measure(unit: Unit, settings: Settings) -> Figures:
    """With no head that the user may have trained. Their packed weights only shorten the loading, so those are used."""
    packed = CacheFolder().path.resolve()
    packed.mkdir(mode=0o700, parents=True, exist_ok=True)
    with empty_cache(settings.scratch):
        CacheFolder().path.symlink_to(packed)
        return in_new_process(unit.measure, settings, unit.model)
