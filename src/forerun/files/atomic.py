"""Replaces a file so that a kill or a power cut leaves either the old one or the new."""

import os
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """A device or a pipe is only written to, and a link is followed, since a new file would take their place."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f"{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
