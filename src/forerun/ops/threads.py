"""How many threads may compute at once."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from forerun.errors import InputError
from forerun.ops.cgroups import MEMBERSHIP, MOUNT, own_cgroups
from forerun.ops.topology import allowed_cores

MOST_THREADS = 1024


def threads_from_environment() -> int | None:
    if not (setting := os.environ.get("FORERUN_NUM_THREADS")):
        return None
    if not (setting.isdecimal() and 1 <= int(setting) <= MOST_THREADS):
        raise InputError(f"FORERUN_NUM_THREADS is {setting!r}. Set it to a number from 1 to {MOST_THREADS}.")
    return int(setting)


def available_threads() -> int:
    """FORERUN_NUM_THREADS, or else the physical cores that the affinity mask and the cgroup's quota allow."""
    return threads_from_environment() or max(1, min([len(allowed_cores()), *map(math.floor, cgroup_quotas())]))


def cgroup_quotas(mount: Path = MOUNT, membership: Path = MEMBERSHIP) -> Iterator[float]:
    """The quota, in cores, of each cgroup that holds this process and has one."""
    for group in own_cgroups("cpu", mount, membership):
        if group.version == 1:
            fields = [group.read("cpu.cfs_quota_us"), group.read("cpu.cfs_period_us")]
        else:
            fields = group.read("cpu.max").split()
        if len(fields) == 2 and all(field.isdecimal() for field in fields):
            yield int(fields[0]) / int(fields[1])
