"""The folder that a head is trained in."""

import errno
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from forerun.checkpoints.cache.folder import cache_root
from forerun.checkpoints.source import CONFIG
from forerun.config.model_fields import Fields, read_json
from forerun.drafters.head.folder import is_head
from forerun.errors import InputError
from forerun.files.atomic import write_atomically

WORK = "training"
"""The folder, inside a head's, with what only more training needs."""
ROUNDS = "rounds.json"
"""In that folder: how far learning while serving has come."""
REQUESTS = "requests"
"""The folder with the examples from users' requests."""
_PRIVATE = "private"
"""In `WORK`: a file with the name of the folder, outside the head's, that holds examples from the user's data."""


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


def dataset_folder(head: Path, private: bool = False) -> Path:
    """Where the examples of a claimed head lie. Once they are `private`, that is in the cache, and they stay there.

    A head's folder is made to be shared, so the examples that it already holds are moved out too.
    """
    work, link = head / WORK, head / WORK / _PRIVATE
    if private and not link.exists():
        write_atomically(link, secrets.token_hex(16).encode())
    if not link.exists():
        return work
    if not re.fullmatch(rb"[0-9a-f]{32}", name := link.read_bytes().strip()):
        raise InputError(f"{link} is damaged. Delete it, and the model scores the data again.")
    folder = cache_root() / _PRIVATE / name.decode()
    keep_private(folder.parent)
    keep_private(folder)
    for path in (*work.glob("shard-*.safetensors"), *work.glob("fit.safetensors")):
        Path(shutil.move(path, folder / path.name)).chmod(0o600)
    for path in work.glob("*shard-*.partial"):  # of a killed run
        path.unlink()
    return folder


def keep_private(folder: Path) -> None:
    """Make a folder that only its owner can read."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(PermissionError):  # Another user's, such as a mounted volume: that user chose who reads it.
        folder.chmod(0o700)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
