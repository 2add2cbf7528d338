"""Finds the Linux control groups that hold this process, and so may limit its memory or its cores."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

MOUNT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


class Cgroup(NamedTuple):
    version: int
    folder: Path

    def read(self, name: str) -> str:
        return read_kernel_file(self.folder / name)


def own_cgroups(controller: str, mount: Path, membership: Path) -> Iterator[Cgroup]:
    """This process's groups and their ancestors. In a container the mount itself is often the only one there."""
    for line in read_kernel_file(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, top = (1, mount / controller) if controllers else (2, mount)
            own = PurePosixPath(path.lstrip("/"))
            yield from (Cgroup(version, top / group) for group in (own, *own.parents))


def read_kernel_file(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
