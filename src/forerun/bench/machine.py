"""What a benchmark ran on."""

import os
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

import psutil

if TYPE_CHECKING:
    from forerun.ops import Ops

_T = TypeVar("_T")
_PROBE_BYTES = 1 << 30  # more than any cache holds
_PROBES = 8


@dataclass(frozen=True, slots=True)
class Machine:
    processor: str
    cores: int
    """Logical cores that this process may run on."""
    memory_bytes: int
    system: str

    @classmethod
    def here(cls) -> Self:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return cls(_processor(), cores, psutil.virtual_memory().total, f"{platform.system()} {platform.machine()}")

    def __str__(self) -> str:
        return f"{self.processor}, {self.cores} cores, {self.memory_bytes / 2**30:.0f} GiB, {self.system}"


def measure_bandwidth(ops: "Ops") -> float:
    """Bytes a second that a bare sum reads from the device's memory, at the best of several tries."""
    import torch

    def read() -> float:
        free = ops.platform.memory().available
        numbers = torch.ones(min(_PROBE_BYTES, free // 2) // 4, device=ops.device)
        seconds = []
        for _ in range(_PROBES):
            began = time.perf_counter()
            numbers.sum().item()
            seconds.append(time.perf_counter() - began)
        return numbers.nbytes / min(seconds)

    return on_all_cores(read)


def on_all_cores(function: Callable[..., _T], *arguments: object) -> _T:
    """Call it on a new thread: one that has run a model on the C++ core has PyTorch set to a single thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def _processor() -> str:
    with suppress(OSError):
        if named := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return named[1]
    return platform.processor() or platform.machine()
