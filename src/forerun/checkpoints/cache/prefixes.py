"""The folder of the prefix cache on disk, which any number of models and processes may share.

An entry is a file: its bytes, then the 128-bit XXH3 of its name and those bytes. Its time of modification says when it
was last used. Writers take turns by `lock`, and keep the size of all entries in `total`, so that they seldom have to
list the folder.
"""

import errno
import logging
import os
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_128

from forerun.errors import InputError

logger = logging.getLogger(__name__)

_SUBFOLDER = "forerun-prefixes"
_SUFFIX = ".kv1"  # with the version of the format
_CHECKSUM_BYTES = 16
_BLOCK = 4096  # the least that a file takes of a disk
_AFTER_EVICTION = 0.9  # share of the limit that stays in use, so that the next entries need no listing
_PATIENCE = 5.0  # seconds to wait for another process that is writing


class PrefixFolder:
    """Whatever goes wrong with its files is logged once and costs only time. Only one thread may `write`."""

    def __init__(self, folder: str, limit: int) -> None:
        """Refuses a folder that cannot be made, or made private. `limit` is in bytes."""
        self.path = Path(os.path.abspath(os.path.expanduser(folder)), _SUBFOLDER)
        self._limit = limit
        self._room = 0  # The limit, or less on a small disk. It is 0 until the folder has been listed.
        self._refused_up_to = 0  # Entries that were last used by then are not worth another try.
        self._warned: set[str] = set()
        try:
            self._create()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                cause = error.strerror
                raise InputError(
                    f"prefix_cache_dir is {folder}, which cannot be used ({cause}). Name another."
                ) from None

    def __contains__(self, name: str) -> bool:
        return os.path.exists(self._file(name))

    def read(self, name: str, data: memoryview) -> bool:
        """Whether `data` now holds the entry. A damaged one is deleted, so that it will be written anew."""
        try:
            with open(self._file(name), "rb") as file:
                if file.readinto(data) == len(data) and file.read(_CHECKSUM_BYTES + 1) == _checksum(name, data):
                    return True
            cause = "a checksum does not match"
        except FileNotFoundError:  # evicted since it was looked up
            return False
        except OSError as error:
            cause = str(error.strerror)
        self._warn("The prefix cache in %s is damaged (%s), so some text is read again.", cause)
        with suppress(OSError):
            os.unlink(self._file(name))
        return False

    def wants(self, name: str, used_at: int) -> bool:
        """Note that an entry was used, in nanoseconds since the epoch. True if it is absent and worth writing."""
        try:
            os.utime(self._file(name), ns=(used_at, used_at))
        except OSError:
            return used_at > self._refused_up_to
        return False

    def write(self, name: str, data: memoryview, used_at: int) -> None:
        """Only entries that were used earlier make way. It does not sync: the checksum shows what a power cut lost."""
        partial = self.path / "partial"  # what a killed writer left of it is overwritten
        try:
            self._create()
            with FileLock(self.path / "lock", timeout=_PATIENCE, mode=0o600):
                if not self._reserve(_on_disk(len(data) + _CHECKSUM_BYTES), used_at):
                    self._refused_up_to = used_at
                    return
                try:
                    _write_privately(partial, data, _checksum(name, data))
                    os.utime(partial, ns=(used_at, used_at))
                    partial.replace(self._file(name))
                finally:
                    partial.unlink(missing_ok=True)
        except OSError as error:
            self._room, self._refused_up_to = 0, time.time_ns()
            self._warn(
                "The prefix cache in %s cannot be written (%s), so some text is not kept.", error.strerror or error
            )

    def delete(self, start: str) -> None:
        """Delete the entries whose names begin with `start`."""
        for path in self.path.glob(f"{start}*{_SUFFIX}"):
            path.unlink(missing_ok=True)

    def _create(self) -> None:
        """The operator's own folder may hold other things, so it keeps its permissions."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        status = self.path.lstat()
        if stat.S_ISLNK(status.st_mode):
            raise OSError(errno.EPERM, f"{self.path} is a link to another folder")
        if not hasattr(os, "geteuid"):  # Windows has neither owners' numbers nor modes.
            return
        if status.st_uid != os.geteuid():
            raise OSError(errno.EPERM, f"{self.path} belongs to another user")
        if status.st_mode & 0o077:
            self.path.chmod(0o700)
            if self.path.stat().st_mode & 0o077:  # as on many network shares
                raise OSError(errno.EPERM, "its file system cannot keep other users out")

    def _reserve(self, size: int, used_at: int) -> bool:
        """The count can only be too high, as after a kill, and then the next listing corrects it."""
        try:
            total = int((self.path / "total").read_bytes())
        except (FileNotFoundError, ValueError):
            total = self._room
        if total + size > self._room:
            total = self._evict(size, used_at)
        fits = total + size <= self._room
        _write_privately(self.path / "total", b"%d" % (total + size if fits else total))
        return fits

    def _evict(self, size: int, used_at: int) -> int:
        """Make room for `size` bytes, least recently used first. Returns the size of what is left."""
        entries = []
        for path in self.path.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):
                status = path.stat()
                is_future = status.st_mtime > time.time() + 1  # the clock was set back
                entries.append((0 if is_future else status.st_mtime_ns, _on_disk(status.st_size), path.name))
        total = sum(bytes_ for _, bytes_, _ in entries)
        self._room = min(self._limit, (total + shutil.disk_usage(self.path).free) // 2)
        if size > self._room:
            self._warn(
                "The prefix cache in %s has no room for an entry of %s bytes. Raise prefix_cache_gb.", f"{size:,}"
            )
            size = 0
        wanted = self._room if total + size <= self._room else _AFTER_EVICTION * self._room
        for last_used, bytes_, name in sorted(entries):
            if total > self._room or (total + size > wanted and last_used < used_at):
                (self.path / name).unlink(missing_ok=True)
                total -= bytes_
        return total

    def _file(self, name: str) -> str:
        return os.path.join(self.path, name + _SUFFIX)

    def _warn(self, message: str, detail: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, self.path.parent, detail)


def _checksum(name: str, data: memoryview) -> bytes:
    checksum = xxh3_128(name.encode())
    checksum.update(data)
    return checksum.digest()


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK


def _write_privately(path: Path, *pieces: bytes | memoryview) -> None:
    path.unlink(missing_ok=True)  # What is there may be a link, or readable by others.
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(pieces)
