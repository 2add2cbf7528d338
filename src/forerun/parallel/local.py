"""Ranks as child processes. They talk on loopback only."""

import os
import tempfile
from contextlib import ExitStack

from torch import distributed

from forerun.ops import Ops
from forerun.parallel.child import Child
from forerun.parallel.collectives import SharedMemory
from forerun.parallel.follower import Follower, Rendezvous
from forerun.parallel.placement import Placement
from forerun.parallel.ranks import Ranks


class LocalRanks(Ranks):
    def __init__(self, size: int, placements: list[Placement], cleanup: ExitStack) -> None:
        super().__init__(cleanup)
        self.placements = placements
        self.addresses = ["127.0.0.1"] * size
        self._environment = {}
        if placements[0].device == "cpu":
            self._shared_memory = SharedMemory.create(size, cleanup, spin=bool(placements[0].cpus))
        elif "NCCL_SOCKET_IFNAME" not in os.environ:
            self._environment["NCCL_SOCKET_IFNAME"] = "lo"
        for _ in range(1, size):
            child = Child(Follower, self._shared_memory.descriptors if self._shared_memory else (), self._environment)
            self.followers.append(child)
            cleanup.callback(child.stop)

    def connect(self, ops: Ops, backend: str) -> None:
        """NCCL takes its interface from the environment alone. That is the application's, so it is put back."""
        os.environ.update(self._environment)
        try:
            super().connect(ops, backend)
        finally:
            for name in self._environment:
                os.environ.pop(name, None)

    def _host_rendezvous(self) -> tuple[distributed.Store, Rendezvous]:
        """A file in a private folder: a TCP store would take any user's word for where a rank listens."""
        path = os.path.join(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="forerun-")), "ranks")
        return distributed.FileStore(path, len(self.addresses)), path
