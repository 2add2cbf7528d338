"""A group of ranks on torch.distributed: gloo between hosts' memories, NCCL between GPUs.

No default process group is made, so an application's own is left alone and several engines can coexist.
"""

import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from forerun.parallel.collectives.shared_memory import SharedMemory, SharedMemorySum

CONNECTING = timedelta(minutes=2)
_FOREVER = timedelta(days=3650)  # a follower waits inside an exchange for as long as the engine is idle
_TICK = timedelta(seconds=0.25)
_FRAME = 1024  # bytes: most messages fit one exchange, length and all
_LENGTH = 8


class Group:
    """Every rank must make the same calls in the same order. Rank 0 is the source and the destination."""

    def __init__(
        self,
        store: distributed.Store,
        rank: int,
        size: int,
        address: str,
        device: torch.device,
        shared_memory: SharedMemory | None,
        is_broken: Callable[[], bool] = lambda: False,
    ) -> None:
        """Connect to the others, listening on `address` alone."""
        self.rank = rank
        self.size = size
        self.is_broken = is_broken
        """Asked during a long wait: a rank that has yet to connect, or whose machine vanishes, closes no connection."""
        self._gloo = self._join(partial(_connect_gloo, distributed.PrefixStore("gloo", store), rank, size, address))
        self._shared_memory = SharedMemorySum(shared_memory, rank) if shared_memory else None
        self._nccl: Any = None
        if device.type == "cuda":
            self._nccl = self._join(partial(_connect_nccl, distributed.PrefixStore("nccl", store), rank, size, device))

    def add_up(self, part: Tensor, total: Tensor) -> None:
        """Add every rank's `part` to `total`, in rank order.

        An all-reduce orders its sums by the tensor's size, so a row's result would depend on the rows beside it.
        """
        if self._shared_memory:
            self._shared_memory.add_up(part, total, self.is_broken)
            return
        parts = part.new_empty(self.size, *part.shape)
        if self._nccl:
            self._nccl._allgather_base(parts, part).wait()
        else:  # one hop, where gloo's all-gather goes round a ring
            self._finish(self._gloo.alltoall_base(parts, part.expand_as(parts).contiguous(), [], []))
        for addend in parts.unbind():
            total += addend

    def gather(self, part: Tensor) -> list[Tensor]:
        """Every rank's `part`, all of one shape, on rank 0; nothing on the others."""
        parts = [torch.empty_like(part) for _ in range(self.size)] if self.rank == 0 else []
        if self._nccl:
            self._nccl.gather(parts, part, 0).wait()
        else:
            self._finish(self._gloo.gather(parts, part, 0))
        return parts

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite the tensor with rank 0's."""
        if tensor.is_cuda:
            self._nccl.broadcast(tensor, 0).wait()
        else:
            self._finish(self._gloo.broadcast(tensor, 0))

    def announce(self, message: Any) -> None:
        """Send plain data from rank 0. It goes as JSON, so that nothing read from a socket can run code."""
        body = json.dumps(message, separators=(",", ":")).encode()
        data = bytearray((len(body).to_bytes(_LENGTH, "little") + body).ljust(_FRAME))
        whole = torch.frombuffer(data, dtype=torch.uint8)
        self.broadcast(whole[:_FRAME])
        if len(whole) > _FRAME:
            self.broadcast(whole[_FRAME:])

    def listen(self) -> Any:
        """The next message that rank 0 announces."""
        data = self._receive(_FRAME)
        end = _LENGTH + int.from_bytes(data[:_LENGTH], "little")
        if end > _FRAME:
            data += self._receive(end - _FRAME)
        return json.loads(data[_LENGTH:end])

    def abort(self) -> None:
        """From any thread: release GPUs that wait for a rank that is gone."""
        if self._nccl:
            self._nccl.abort()

    def _join(self, connect: Callable[[], Any]) -> Any:
        """Connecting cannot be cancelled, so it has a thread that can be left behind and does not hold up an exit."""
        connecting: Future[Any] = Future()

        def run() -> None:
            try:
                connecting.set_result(connect())
            except Exception as error:
                connecting.set_exception(error)

        threading.Thread(target=run, name="forerun-joining", daemon=True).start()
        while not wait([connecting], _TICK.total_seconds()).done:
            if self.is_broken():
                raise ConnectionError("A rank does not answer.")
        return connecting.result()

    def _receive(self, count: int) -> bytes:
        data = np.empty(count, np.uint8)
        self.broadcast(torch.from_numpy(data))
        return data.tobytes()

    def _finish(self, work: Any) -> None:
        while True:
            with suppress(RuntimeError):  # a timeout, or a failure that the wait below raises again
                work.wait(_TICK)
            if work.is_completed():
                work.wait()
                return
            if self.is_broken():
                threading.Thread(target=self._outlast, args=(work,), daemon=True).start()
                raise ConnectionError("A rank does not answer.")

    def _outlast(self, work: Any) -> None:
        """Gloo cannot cancel an exchange, and its destructor waits for one. This thread keeps the group alive."""
        with suppress(RuntimeError):
            work.wait()


def _connect_gloo(store: distributed.Store, rank: int, size: int, address: str) -> Any:
    _never_preempt()
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._threads = 1
    options._timeout = CONNECTING
    group = gloo(store, rank, size, options)
    group.set_timeout(_FOREVER)
    return group


def _connect_nccl(store: distributed.Store, rank: int, size: int, device: torch.device) -> Any:
    nccl: Any = distributed.ProcessGroupNCCL
    with torch.cuda.device(device):
        group = nccl(store, rank, size, nccl.Options())
        group.broadcast(torch.zeros(1, device=device), 0).wait()  # it connects at its first exchange
    return group


def _never_preempt() -> None:
    """Gloo's threads inherit this scheduling class.

    Its socket thread spins on a lock that its sending thread holds. If it could preempt that one, then with one core
    to a rank every exchange would last a whole time slice: 3 ms in place of 0.15.
    """
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
