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


class BoardFiles(NamedTuple):
    """Descriptors that the ranks inherit. Nothing has a name, so nothing is left behind or open to others."""

    memory: int
    bells: list[tuple[int, int]]
    """Each rank's pipe."""
    spin: bool
    """Whether the ranks have cores of their own, and so may keep them busy while they wait."""

    @classmethod
    def create(cls, size: int, cleanup: ExitStack, spin: bool = False) -> "BoardFiles":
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
        return [self.memory, *(end for bell in self.bells for end in bell)]


class Board:
    """Each rank posts its part, rings the others, and reads all parts once it has been rung by as many.

    A ring may belong to a faster rank's next sum, but that rank has then seen every part of this one. Sums take turns
    on two sides, since a rank can be one sum ahead of another, never two.
    """

    def __init__(self, files: BoardFiles, rank: int) -> None:
        self._rank = rank
        self._sides = list(np.frombuffer(mmap.mmap(files.memory, 0), np.float32).reshape(2, len(files.bells), _FLOATS))
        self._bell = files.bells[rank][0]
        self._others = [bell for other, (_, bell) in enumerate(files.bells) if other != rank]
        self._spin_seconds = _SPIN_SECONDS if files.spin else 0.0
        self._rung = select.poll()
        self._rung.register(self._bell, select.POLLIN)

    def add_up(self, part: Tensor, total: Tensor, is_broken: Callable[[], bool]) -> None:
        """As `Group.add_up`, with the same bits."""
        own, sums = part.view(-1).numpy(), total.view(-1).numpy()
        for start in range(0, len(own), _FLOATS):
            piece = sums[start : start + _FLOATS]
            self._sides.reverse()
            parts = self._sides[0][:, : len(piece)]
            parts[self._rank] = own[start : start + _FLOATS]
            self._meet(is_broken)
            for addend in parts:
                piece += addend

    def _meet(self, is_broken: Callable[[], bool]) -> None:
        for bell in self._others:
            os.write(bell, b".")
        missing = len(self._others)
        sleepy = time.monotonic() + self._spin_seconds
        while missing:
            spinning = time.monotonic() < sleepy
            if self._rung.poll(0 if spinning else _TICK_MS):
                missing -= len(os.read(self._bell, missing))
            elif not spinning and is_broken():
                raise ConnectionError("A rank does not answer.")
