"""The folder that a head is trained in."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from forerun.checkpoints.source import CONFIG
from forerun.config.model_fields import Fields, read_json
from forerun.drafters.head.folder import is_head
from forerun.errors import InputError

WORK = "training"
"""The folder, inside a head's, with what only more training needs."""
ROUNDS = "rounds.json"
"""In that folder: how far learning while serving has come."""
REQUESTS = "requests"
"""The folder with the lessons from users' requests."""


def check_folder(folder: Path, identity: str, setting: str) -> None:
    """A head's files have a model's names, so only a folder that is new, or this target's head's, may be written."""
    if (folder / CONFIG).is_file():
        config = read_json(folder / CONFIG)
        if not is_head(config) or Fields(config, str(folder / CONFIG)).section("target").get("fingerprint") != identity:
            raise InputError(f"{folder} holds a model, or the head of another. Give a new folder as {setting}.")
    elif folder.is_file() or (folder.is_dir() and any(folder.iterdir()) and not (folder / WORK / "lock").exists()):
        raise InputError(f"{folder} is not an empty folder. Give a new one as {setting}.")


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    (folder / WORK).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / WORK / "lock", thread_local=False).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another `forerun train`, or an engine that learns, is writing {folder}. Wait for it to end."
        ) from None
    with lock:
        yield


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
