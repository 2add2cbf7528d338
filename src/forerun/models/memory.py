"""How much of the host's memory this process may use."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil


class _Controller(NamedTuple):
    """Where one version of cgroups keeps its accounts."""

    mount: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]
    """Entries of memory.stat that the kernel reclaims before it enforces the limit."""


_V2 = _Controller("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
_V1 = _Controller(
    "sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def memory_limit(root: Path = Path("/")) -> tuple[int, int]:
    """(total, available) bytes, within every cgroup that holds this process. The page cache counts as available."""
    host = psutil.virtual_memory()
    total, available = host.total, host.available
    for controller, group in _groups(root):
        limits = [int(text) for name in controller.limits if (text := _read(group / name)).isdigit()]
        if limits:
            total = min(total, *limits)
            available = min(available, min(limits) - _in_use(controller, group))
    return total, max(available, 0)


def _groups(root: Path) -> Iterator[tuple[_Controller, Path]]:
    """This process's groups and their ancestors. In a container the mount itself is often the only one there."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            controller = _V1 if controllers else _V2
            own = PurePosixPath(path.lstrip("/"))
            yield from ((controller, root / controller.mount / group) for group in (own, *own.parents))


def _in_use(controller: _Controller, group: Path) -> int:
    stats = dict(line.split(maxsplit=1) for line in _read(group / "memory.stat").splitlines())
    page_cache = sum(int(stats.get(name, 0)) for name in controller.page_cache)
    return max(int(_read(group / controller.usage) or 0) - page_cache, 0)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
