"""The memory budget that a server's models share, and who leaves when it is short."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

import psutil

from forerun.ops.host_memory import trim_heap
from forerun.ops.platform import Platform
from forerun.server.settings import ServerConfig

_SHARE = 0.9  # of the device's memory, unless the settings give a budget


class SharedMemory:
    """One device's. Make it before any model loads: what the process has in RAM by then counts against the budget."""

    def __init__(self, platform: Platform, config: ServerConfig) -> None:
        self.platform = platform
        trim_heap()
        memory = platform.memory()
        self.budget = int(memory.total * (config.memory_share or (1 if config.memory_gb else _SHARE)))
        if config.memory_gb:
            self.budget = min(self.budget, int(config.memory_gb * 1e9))
        self.own = psutil.Process().memory_info().rss if memory.shared else 0
        self._held_before = _held_ram()

    def capacity(self, reserved: int) -> int:
        """The bytes that the models may have together, when they have `reserved`. Other programs can lower it."""
        held = reserved
        if self.platform.takes_memory_on_use:  # Unfilled caches and mapped weights count as available already.
            held = min(reserved, max(_held_ram() - self._held_before, 0))
        return max(min(self.budget - self.own, self.platform.memory().available + held), 0)


def _held_ram() -> int:
    """The resident bytes of this process and its ranks, without the pages of files."""
    held, server = 0, psutil.Process()
    for process in server, *server.children():
        with suppress(psutil.Error):  # It has ended.
            memory = process.memory_info()
            held += memory.rss - getattr(memory, "shared", 0)  # Only Linux tells them apart.
    return held


class _Sized(Protocol):
    size: int


_Resident = TypeVar("_Resident", bound=_Sized)


def choose_leavers(residents: Sequence[_Resident], shortfall: int) -> list[_Resident] | None:
    """The first of `residents` that together free `shortfall` bytes, or None if all of them do not.

    One that the later ones make needless stays, such as a small embedding model beside a large model that must go.
    """
    leavers = []
    for resident in residents:
        if shortfall > 0:
            leavers.append(resident)
            shortfall -= resident.size
    if shortfall > 0:
        return None
    for resident in reversed(leavers[:]):
        if shortfall + resident.size <= 0:
            leavers.remove(resident)
            shortfall += resident.size
    return leavers
