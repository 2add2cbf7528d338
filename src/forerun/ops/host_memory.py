"""How much of the host's memory this process may use, and how it gives some back."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from forerun.ops.cgroups import MEMBERSHIP, MOUNT, Cgroup, own_cgroups


class _Accounts(NamedTuple):
    """What one version of cgroups calls its figures."""

    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]
    """Entries of memory.stat that the kernel reclaims before it enforces the limit."""


_ACCOUNTS = {
    1: _Accounts(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    2: _Accounts(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
}


def memory_limit(mount: Path = MOUNT, membership: Path = MEMBERSHIP) -> tuple[int, int]:
    """(total, available) bytes, within every cgroup that holds this process. The page cache counts as available."""
    host = psutil.virtual_memory()
    total, available = host.total, host.available
    for group in own_cgroups("memory", mount, membership):
        limits = [int(text) for name in _ACCOUNTS[group.version].limits if (text := group.read(name)).isdigit()]
        if limits:
            total = min(total, *limits)
            available = min(available, min(limits) - _in_use(group))
    return total, max(available, 0)


def trim_heap() -> None:
    """Return freed memory to the system, which glibc does not do by itself. Other threads run meanwhile."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)


def _in_use(group: Cgroup) -> int:
    accounts = _ACCOUNTS[group.version]
    stats = dict(line.split(maxsplit=1) for line in group.read("memory.stat").splitlines())
    page_cache = sum(int(stats.get(name, 0)) for name in accounts.page_cache)
    return max(int(group.read(accounts.usage) or 0) - page_cache, 0)
