"""Sums through shared memory, for CPU ranks on one machine. Gloo's threads and sockets cost far more than the sum."""

import mmap
import os
import select
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from torch import Tensor

_FLOATS = 1 << 18  # of one rank's part at a time
_TICK_MS = 250
_SPIN_SECONDS = 0.003  # a core that has gone to sleep takes longer to wake than a sum does


class SharedMemory(NamedTuple):
    """Descriptors that the ranks inherit. Nothing has a name, so nothing is left behind or open to others."""

    memory: int
    pipes: list[tuple[int, int]]
    """For each rank, the pipe on which the others signal that their parts are written."""
    spin: bool
    """Whether the ranks have cores of their own, and so may keep them busy while they wait."""

    @classmethod
    def create(cls, size: int, cleanup: ExitStack, spin: bool = False) -> "SharedMemory":
        if hasattr(os, "memfd_create"):
            memory = os.memfd_create("forerun-sums")
        else:
            with tempfile.TemporaryFile() as file:
                memory = os.dup(file.fileno())
        os.ftruncate(memory, 2 * size * _FLOATS * 4)
        files = cls(memory, [os.pipe() for _ in range(size)], spin)
        for descriptor in files.descriptors:
            cleanup.callback(os.close, descriptor)
        return files

    @property
    def descriptors(self) -> list[int]:
        return [self.memory, *(end for pipe in self.pipes for end in pipe)]


class SharedMemorySum:
    """Each rank writes its part, signals the others, and reads all parts once it has had as many signals.

    A signal may belong to a faster rank's next sum, but that rank has then seen every part of this one. Sums alternate
    between two buffers, since a rank can be one sum ahead of another, never two.
    """

    def __init__(self, files: SharedMemory, rank: int) -> None:
        self._rank = rank
        floats = np.frombuffer(mmap.mmap(files.memory, 0), np.float32)
        self._buffers = list(floats.reshape(2, len(files.pipes), _FLOATS))
        self._pipe = files.pipes[rank][0]
        self._others = [pipe for other, (_, pipe) in enumerate(files.pipes) if other != rank]
        self._spin_seconds = _SPIN_SECONDS if files.spin else 0.0
        self._poll = select.poll()
        self._poll.register(self._pipe, select.POLLIN)

    def add_up(self, part: Tensor, total: Tensor, is_broken: Callable[[], bool]) -> None:
        """As `Group.add_up`, with the same bits."""
        own, sums = part.view(-1).numpy(), total.view(-1).numpy()
        for start in range(0, len(own), _FLOATS):
            piece = sums[start : start + _FLOATS]
            self._buffers.reverse()
            parts = self._buffers[0][:, : len(piece)]
            parts[self._rank] = own[start : start + _FLOATS]
            self._meet(is_broken)
            for addend in parts:
                piece += addend

    def _meet(self, is_broken: Callable[[], bool]) -> None:
        for pipe in self._others:
            os.write(pipe, b".")
        missing = len(self._others)
        sleepy = time.monotonic() + self._spin_seconds
        while missing:
            spinning = time.monotonic() < sleepy
            if self._poll.poll(0 if spinning else _TICK_MS):
                missing -= len(os.read(self._pipe, missing))
            elif not spinning and is_broken():
                raise ConnectionError("A rank does not answer.")
