"""The cores that this process may use: which are efficiency cores, and which NUMA node each is on."""

import os
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from forerun.ops.cgroups import read_kernel_file

DEVICES = Path("/sys/devices")
_EFFICIENCY_CAPACITY = 0.7  # of the fastest core's; ARM's middle cores have about 0.85, and its little ones under 0.5


class Core(NamedTuple):
    """A physical core. Its hardware threads share its arithmetic, so they count once."""

    cpus: frozenset[int]
    """The numbers of its hardware threads. Empty on a system where a thread cannot be pinned."""
    node: int = 0
    efficiency: bool = False


def allowed_cores() -> list[Core]:
    """Those of the calling thread's affinity mask."""
    if sys.platform == "linux":
        return linux_cores(os.sched_getaffinity(0))
    count = os.cpu_count() or 1
    performance = _apple_performance_cores() if sys.platform == "darwin" else None
    return [Core(frozenset(), 0, place >= (performance or count)) for place in range(count)]


def linux_cores(cpus: Collection[int], devices: Path = DEVICES) -> list[Core]:
    """Intel lists its efficiency cores. ARM and AMD give each core a capacity."""
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in sorted(cpus)}
    capacities = {cpu: int(read_kernel_file(folder / "cpu_capacity") or 1) for cpu, folder in folders.items()}
    listed = _cpu_list(read_kernel_file(devices / "cpu_atom/cpus"))
    cores: dict[frozenset[int], Core] = {}
    for cpu, folder in folders.items():
        siblings = _cpu_list(read_kernel_file(folder / "topology/thread_siblings_list"))
        own = frozenset(siblings.intersection(cpus) | {cpu})
        node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        cores[own] = Core(own, node, cpu in listed or capacities[cpu] < _EFFICIENCY_CAPACITY * max(capacities.values()))
    return list(cores.values())


def _cpu_list(text: str) -> set[int]:
    """From the kernel's form, as in "0-3,8"."""
    ranges = [part.split("-") for part in text.split(",") if part]
    return {cpu for bounds in ranges for cpu in range(int(bounds[0]), int(bounds[-1]) + 1)}


def _apple_performance_cores() -> int | None:
    answer = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True, text=True)
    return int(answer.stdout) if answer.returncode == 0 else None
