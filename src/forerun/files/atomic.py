"""Replaces a file so that a kill or a power cut leaves either the old one or the new."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: Path, data: bytes | Iterable[bytes | memoryview], sync: bool = True) -> None:
    """The file keeps its permissions, and `data` may still be reading it.

    A device or a pipe is only written to, and a link is followed, since a new file would take their place.
    Without `sync`, it is safe from a kill but not from a power cut.
    """
    pieces = [data] if isinstance(data, bytes) else data
    if path.exists() and not path.is_file():
        path.write_bytes(b"".join(pieces))
        return
    path = path.resolve()
    # No user's file has this name, and the next write removes one that a kill left behind.
    partial = path.with_name(f".{path.name}.forerun.partial")
    try:
        partial.unlink(missing_ok=True)
        with open(partial, "xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.writelines(pieces)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
