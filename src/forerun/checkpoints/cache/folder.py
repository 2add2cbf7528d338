"""Where the cache is, how large it may grow, and which file makes way."""

import logging
import math
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from forerun.checkpoints.cache.file import Damaged, Entry, map_entry, write_entry
from forerun.errors import InputError

logger = logging.getLogger(__name__)

LIMIT_VARIABLE = "FORERUN_PACKED_GB"
_DEFAULT_GIGABYTES = "32"
_SUFFIX = ".packed"
_PATIENCE = 60.0  # seconds to wait for another process that is writing


def cache_root() -> Path:
    """Holds all that Forerun stores unasked."""
    if own := os.environ.get("FORERUN_CACHE"):
        return Path(os.path.expanduser(own))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "forerun"


def heads_folder() -> Path:
    """Holds a folder for each target, named by its fingerprint."""
    return cache_root() / "heads"


class CacheFolder:
    """Entries by key. Whatever goes wrong with its files is logged, and the caller goes on without them."""

    def __init__(self) -> None:
        self.path = cache_root() / "packed"
        self.limit = _limit()
        """Bytes. With 0, the cache is neither read nor written."""
        if str(self.path).startswith("~"):  # a user without a home
            self.limit = 0

    def find(self, key: str, threads: int = 1) -> Entry | None:
        path = self.path / f"{key}{_SUFFIX}"
        if not self.limit or not os.path.isfile(path):
            return None
        try:
            entry = map_entry(path, threads)
        except (Damaged, OSError) as error:
            logger.warning("%s cannot be used (%s), so this start takes longer.", path, _cause(error))
            with suppress(OSError):
                path.unlink()
            return None
        with suppress(OSError):  # a folder that is only readable still serves
            os.utime(path)
        return entry

    def keep(self, key: str, entry: Entry, subject: str | None = None) -> bool:
        """Whether the cache now has an entry for `key`, perhaps another process's. If not, a notice names `subject`."""
        if not self.limit:
            return False
        from filelock import FileLock  # a start that only reads should not wait for it

        path = self.path / f"{key}{_SUFFIX}"
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # the model may be private
            with FileLock(self.path / "lock", timeout=_PATIENCE):
                if not path.exists():
                    self._make_room(entry.file_bytes)
                    write_entry(path, entry)
        except OSError as error:
            logger.log(
                logging.INFO if subject else logging.DEBUG,
                "The next start will be no quicker: %s cannot be kept in %s (%s). Set FORERUN_CACHE to another "
                "folder, or %s to another limit (0 for no cache).",
                *(subject or key, self.path, _cause(error), LIMIT_VARIABLE),
            )
            return False
        return True

    def sizes(self) -> dict[Path, int]:
        """Those of its entries, and of what a killed writer has left, unless one is at work."""
        from filelock import FileLock

        paths = list(self.path.glob(f"*{_SUFFIX}"))
        if any(self.path.glob("*.partial")):
            with suppress(OSError), FileLock(self.path / "lock", blocking=False):
                paths += self.path.glob("*.partial")
        return {path: path.stat().st_size for path in paths if path.is_file()}

    def delete(self, paths: Iterable[Path]) -> int:
        """Returns the bytes that this frees, once no engine has them mapped. Unlike the other methods, it may raise."""
        freed = 0
        for path in paths:
            with suppress(FileNotFoundError):
                size = path.stat().st_size
                path.unlink()
                freed += size
        return freed

    def _make_room(self, needed: int) -> None:
        """Deletes the entries that were used longest ago. The caller holds the lock."""
        for path in self.path.glob("*.partial"):  # its writer was killed
            path.unlink(missing_ok=True)
        files = [(path, path.stat()) for path in self.path.glob(f"*{_SUFFIX}")]
        used = sum(status.st_size for _, status in files)
        half = (used + shutil.disk_usage(self.path).free) // 2
        if needed > self.limit:
            raise OSError(f"it needs {needed / 1e9:.3g} GB, and {LIMIT_VARIABLE} allows {self.limit / 1e9:.3g}")
        if needed > half:
            raise OSError(f"it needs {needed / 1e9:.3g} GB, which is more than half of the disk's free space")
        for path, status in sorted(files, key=lambda file: file[1].st_mtime_ns):
            if used + needed > min(self.limit, half):
                path.unlink(missing_ok=True)
                used -= status.st_size


def _limit() -> int:
    setting = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GIGABYTES
    with suppress(ValueError):
        if 0 <= (limit := float(setting) * 1e9) < math.inf:
            return math.ceil(limit)
    raise InputError(f"{LIMIT_VARIABLE} is {setting!r}. Set it to a number of gigabytes, or to 0 for no cache.")


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
