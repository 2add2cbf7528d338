"""Divides one machine's cores or GPUs among ranks and a drafter."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import torch

from forerun.config import EngineConfig
from forerun.errors import InputError
from forerun.ops import Ops, create_ops
from forerun.ops.threads import available_threads
from forerun.ops.topology import Core, allowed_cores

logger = logging.getLogger(__name__)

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
    return divide_cores(ranks, drafter, allowed_cores(), threads or available_threads())


def divide_cores(ranks: int, drafter: bool, cores: Sequence[Core], threads: int) -> list[Placement]:
    """A placement for each rank, then the drafter's, with `threads` among them.

    Ranks get equal threads, since each layer waits for the slowest. Every core goes to somebody, even if there are
    fewer threads, so that two engines are not pinned to the same few cores while others are free.
    """
    cores = [core for node in _by_node(cores) for core in node]
    threads = min(threads, len(cores))
    if threads < ranks + drafter:
        logger.warning(
            "%d processes share %d %s, which is slower than one process would be.",
            ranks + drafter,
            threads,
            "core" if threads == 1 else "cores",
        )
        return [Placement("cpu")] * (ranks + drafter)
    drafting = min(max(threads // _DRAFTERS_SHARE, 1), threads - ranks) if drafter else 0
    drafters_cores = cores[len(cores) - drafting * len(cores) // threads :]
    nodes = _by_node(cores[: len(cores) - len(drafters_cores)])
    if ranks % len(nodes) == 0 and min(map(len, nodes)) >= ranks // len(nodes):
        shares = [share for node in nodes for share in _split(node, ranks // len(nodes))]
    else:
        shares = _split([core for node in nodes for core in node], ranks)
    each = min((threads - drafting) // ranks, *map(len, shares))
    placements = [Placement("cpu", each, _cpus(share)) for share in shares]
    return [*placements, Placement("cpu", drafting, _cpus(drafters_cores))] if drafter else placements


def _by_node(cores: Sequence[Core]) -> list[list[Core]]:
    """Within a node, performance and efficiency cores alternate evenly, so that any run of them has some of both."""
    kinds = defaultdict(list)
    for core in cores:
        kinds[core.node, core.efficiency].append(core)
    spread = sorted(
        (core.node, (place + 0.5) / len(kind), core.efficiency, core)
        for kind in kinds.values()
        for place, core in enumerate(kind)
    )
    return [[core for *_, core in node] for _, node in groupby(spread, key=itemgetter(0))]


def _cpus(cores: Sequence[Core]) -> frozenset[int]:
    return frozenset(cpu for core in cores for cpu in core.cpus)


def _split(cores: Sequence[Core], count: int) -> list[Sequence[Core]]:
    return [cores[index * len(cores) // count : (index + 1) * len(cores) // count] for index in range(count)]
