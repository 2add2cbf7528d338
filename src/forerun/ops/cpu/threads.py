"""How many threads the core starts, and how PyTorch's are kept out of their way."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from forerun.cgroups import MEMBERSHIP, MOUNT, own_cgroups, read_kernel_file
from forerun.errors import InputError
from forerun.ops.torch_threads import set_own_torch_threads

MOST_THREADS = 1024


def default_threads() -> int:
    """FORERUN_NUM_THREADS, or else the physical cores that the affinity mask and the cgroup's quota allow."""
    if setting := os.environ.get("FORERUN_NUM_THREADS"):
        if not (setting.isdecimal() and 1 <= int(setting) <= MOST_THREADS):
            raise InputError(f"FORERUN_NUM_THREADS is {setting!r}. Set it to a number from 1 to {MOST_THREADS}.")
        return int(setting)
    return max(1, min([_allowed_cores(), *map(math.floor, cgroup_quotas())]))


def _allowed_cores() -> int:
    """Hardware threads of one core share its arithmetic, so they count once."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({read_kernel_file(Path(topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})


def cgroup_quotas(mount: Path = MOUNT, membership: Path = MEMBERSHIP) -> Iterator[float]:
    """The quota, in cores, of each cgroup that holds this process and has one."""
    for group in own_cgroups("cpu", mount, membership):
        if group.version == 1:
            fields = [group.read("cpu.cfs_quota_us"), group.read("cpu.cfs_period_us")]
        else:
            fields = group.read("cpu.max").split()
        if len(fields) == 2 and all(field.isdecimal() for field in fields):
            yield int(fields[0]) / int(fields[1])


def keep_torch_serial() -> None:
    """Make PyTorch's ops on the calling thread use no others, which would spin on the core's cores after each op."""
    set_own_torch_threads(1)
