"""Divides one machine's cores or GPUs among ranks and a drafter."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from forerun.config import EngineConfig
from forerun.errors import InputError
from forerun.ops import Ops, create_ops

logger = logging.getLogger(__name__)

Core = frozenset[int]
"""The numbers of one physical core's hardware threads."""

_DRAFTERS_SHARE = 4  # the drafter gets one core in this many


@dataclass(frozen=True)
class Placement:
    """What one rank, or the drafter, computes on."""

    device: str
    threads: int = 1
    cpus: frozenset[int] = frozenset()
    """Empty if it may run on any."""

    def pin(self) -> None:
        """Keep the calling thread, and the threads that it starts from now on, to this placement."""
        if self.cpus:
            os.sched_setaffinity(0, self.cpus)
        if self.device != "cpu":
            torch.cuda.set_device(self.device)

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """For a thread that belongs to the application."""
        before = os.sched_getaffinity(0) if self.cpus else None
        self.pin()
        try:
            yield
        finally:
            if before:
                os.sched_setaffinity(0, before)

    def create_ops(self, backend: str) -> Ops:
        return create_ops(backend, self.device, self.threads)

    def occupy(self, backend: str) -> Ops:
        """For a process that does nothing else."""
        self.pin()
        torch.set_num_threads(self.threads)
        return self.create_ops(backend)


def uses_gpus(config: EngineConfig) -> bool:
    return create_ops(config.backend, config.device, threads=1).device.type == "cuda"


def divide_gpus(ranks: int, drafter: bool, gpus: int) -> list[Placement]:
    """A placement for each rank, then the drafter's."""
    if ranks + drafter > gpus:
        reason = f"tensor_parallel_size {ranks}" + (" with speculative_async" if drafter else "")
        raise InputError(
            f"{reason} needs {ranks + drafter} GPUs, but this machine shows {gpus}. "
            "Use fewer, or span several machines with distributed_executor_backend 'ray'."
        )
    return [Placement(f"cuda:{index}") for index in range(ranks + drafter)]


def divide_machine(ranks: int, drafter: bool, threads: int | None = None) -> list[Placement]:
    """`divide_cores` for the cores that this process may use."""
    nodes = numa_nodes(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    try:
        from forerun.ops.cpu.threads import default_threads
    except ImportError:
        return divide_cores(ranks, drafter, nodes, threads or torch.get_num_threads())
    return divide_cores(ranks, drafter, nodes, threads or default_threads())


def divide_cores(ranks: int, drafter: bool, nodes: Sequence[Sequence[Core]], threads: int) -> list[Placement]:
    """A placement for each rank, then the drafter's, with `threads` among them. Without `nodes`, none is pinned.

    Ranks get equal threads, since each layer waits for the slowest.
    """
    cores = [core for node in nodes for core in node]
    threads = min(threads, len(cores) or threads)
    if threads < ranks + drafter:
        logger.warning(
            "%d processes share %d %s, which is slower than one process would be.",
            ranks + drafter,
            threads,
            "core" if threads == 1 else "cores",
        )
        return [Placement("cpu")] * (ranks + drafter)
    drafting = min(max(threads // _DRAFTERS_SHARE, 1), threads - ranks) if drafter else 0
    drafters_cores = cores[len(cores) - drafting :]
    nodes = [left for node in nodes if (left := [core for core in node if core not in drafters_cores])]
    if nodes and ranks % len(nodes) == 0 and min(map(len, nodes)) >= ranks // len(nodes):
        shares = [share for node in nodes for share in _split(node, ranks // len(nodes))]
    else:
        shares = _split([core for node in nodes for core in node], ranks)
    each = min((threads - drafting) // ranks, min(map(len, shares)) or threads)
    placements = [Placement("cpu", each, frozenset().union(*share)) for share in shares]
    return [*placements, Placement("cpu", drafting, frozenset().union(*drafters_cores))] if drafter else placements


def numa_nodes(cpus: set[int], root: Path = Path("/sys/devices/system/cpu")) -> list[list[Core]]:
    """These CPUs by NUMA node and by core. Linux puts memory on the node of the thread that first touches it."""
    nodes: dict[str, dict[str, set[int]]] = {}
    for cpu in sorted(cpus):
        folder = root / f"cpu{cpu}"
        node = next((link.name for link in folder.glob("node[0-9]*")), "")
        siblings = folder / "topology/thread_siblings_list"
        core = siblings.read_text() if siblings.is_file() else str(cpu)
        nodes.setdefault(node, {}).setdefault(core, set()).add(cpu)
    return [list(map(frozenset, cores.values())) for cores in nodes.values()]


def _split(cores: Sequence[Core], count: int) -> list[Sequence[Core]]:
    return [cores[index * len(cores) // count : (index + 1) * len(cores) // count] for index in range(count)]
