"""Where each of the core's threads may run."""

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

    A thread is pinned to the cores of its node and, if every core gets a thread, of its kind. It is never pinned to
    a single one of several equal cores: another process would choose the same one, while others were free.
    """
    if threads > len(cores):
        return [Seat()] * threads
    several_nodes = len({core.node for core in cores}) > 1
    seats = []
    for own in sorted(_best_first(cores)[:threads], key=lambda core: core.node):
        peers = [core for core in cores if core.node == own.node]
        if threads == len(cores):
            peers = [core for core in peers if core.efficiency == own.efficiency]
        cpus = sorted(cpu for core in peers for cpu in core.cpus) if len(peers) < len(cores) else []
        seats.append(Seat(tuple(cpus), own.node if several_nodes else -1))
    return seats


def _best_first(cores: Sequence[Core]) -> list[Core]:
    """Performance cores before efficiency cores, and each kind from all nodes in turn, for their memory's bandwidth."""
    kinds = defaultdict(list)
    for core in cores:
        kinds[core.efficiency, core.node].append(core)
    turns = [((core.efficiency, turn, core.node), core) for kind in kinds.values() for turn, core in enumerate(kind)]
    return [core for _, core in sorted(turns)]
