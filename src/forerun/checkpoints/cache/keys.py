"""What an entry of the cache depends on. If any of it changes, the entry has another name."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from forerun.checkpoints.cache.file import VERSION

PACKAGE = Path(__file__).parents[2]
SHAPING_CODE = ("checkpoints/**/*.py", "families/*.py", "ops/**/*.py", "runtime/*.py", "text/*.py")


def code_digest(*patterns: str, package: Path = PACKAGE) -> str:
    """A hash of these files of Forerun's own."""
    paths = sorted(path for pattern in patterns for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


_CODE = code_digest(*SHAPING_CODE)
"""Stands in for a version that someone would have to raise. It is read at import, since an upgrade may come later."""


def key_of(files: Iterable[Path], *facts: object) -> str:
    """The repr of each fact must be whole, and the same in every process."""
    return hashlib.sha256(repr((VERSION, _CODE, list(map(file_identity, files)), facts)).encode()).hexdigest()[:32]


def file_identity(path: Path) -> tuple[object, ...]:
    """The time of the last change of status is one that no program can set back."""
    try:
        status = path.stat()
    except OSError:  # whoever reads the file says what is wrong with it
        return (path.name,)
    return path.name, os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
