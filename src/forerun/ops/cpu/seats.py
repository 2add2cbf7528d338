"""Where each of the core's threads may run."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from forerun.ops.topology import Core


class Seat(NamedTuple):
    """One thread's place, as in csrc/placement.h."""

    cpus: tuple[int, ...] = ()
    """Empty for any."""
    node: int = -1
    """The NUMA node that gets the weights which it reads, or -1 to leave them where they are."""


def seats_for(threads: int, cores: Sequence[Core]) -> list[Seat]:
    """The threads of a node follow one another, as their shares of a matrix do.

    A thread is pinned to one core only if every core gets a thread. With fewer threads, another process might choose
    the same cores while others are free, so each thread is only kept on its node.
    """
    if threads > len(cores):
        return [Seat()] * threads
    several_nodes = len({core.node for core in cores}) > 1
    seats = []
    for core in sorted(_best_first(cores)[:threads], key=lambda core: core.node):
        if threads == len(cores):
            cpus = set(core.cpus)
        else:
            cpus = {cpu for other in cores if several_nodes and other.node == core.node for cpu in other.cpus}
        seats.append(Seat(tuple(sorted(cpus)), core.node if several_nodes else -1))
    return seats


def _best_first(cores: Sequence[Core]) -> list[Core]:
    """Performance cores before efficiency cores, and each kind from all nodes in turn, for their memory's bandwidth.

    Small jobs use only the first threads, so each process starts at a different core of a node.
    """
    kinds = defaultdict(list)
    for core in cores:
        kinds[core.efficiency, core.node].append(core)
    turns = [
        ((core.efficiency, (place + os.getpid()) % len(kind), core.node), core)
        for kind in kinds.values()
        for place, core in enumerate(kind)
    ]
    return [core for _, core in sorted(turns)]
