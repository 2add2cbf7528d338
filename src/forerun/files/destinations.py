"""Where a command is to write."""

import os
from pathlib import Path

from forerun.errors import InputError


def check_destination(path: Path, source: Path | None = None) -> None:
    """Find out now, and not after the work is done, that `path` cannot be written or is the file being read."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {path.parent}. Create it first.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: permission denied. Name another file.")
    if source is not None and path.exists() and path.samefile(source):
        raise InputError(f"{path} is also the input. Name another file to write.")
