"""Copies a KV cache's pages and saved states to the prefix cache on disk, and back."""

import logging
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Thread

import torch
from torch import Tensor

from forerun.checkpoints.cache.keys import code_digest, key_of
from forerun.checkpoints.cache.prefixes import PrefixFolder
from forerun.ops.state import State
from forerun.ops.torch_threads import set_own_torch_threads
from forerun.paging.pool import Pool
from forerun.runtime.runner import Runner

logger = logging.getLogger(__name__)

_BACKLOG = 4096  # jobs that may wait for a slow disk; later ones are dropped
_WRITING_SHARE = 0.02  # of one core, while requests run on the CPU. That about keeps up with the reading of a prompt.
_READERS = 4  # Most of a reading goes to touching new memory, which threads do side by side.

_Jobs = SimpleQueue[tuple[Callable[[], object], Future[object]] | None]


class DiskCache:
    """One model's `Disk`. A file's name is a hash of all that the model's bits depend on, then the text's digest.

    Another thread does the writing, straight from the cache. It holds no page, so no request ever waits for it: a page
    that is evicted before its turn is not kept.
    """

    def __init__(
        self, folder: PrefixFolder, runner: Runner, weights: object, target: "DiskCache | None" = None
    ) -> None:
        """`weights` tells the model's from any others, as they are stored in memory."""
        self._folder = folder
        self._writer: _Threads = target._writer if target else _Threads(1)
        self._readers: _Threads = target._readers if target else _Threads(_READERS)
        self._drafters: list[DiskCache] = []
        self._key = key_of([], code_digest("**/*.py"), runner.model.ops.arithmetic, runner.cache.dtype, weights)
        self._tensors = _by_pool(runner.cache.state)
        self._shares_cores = not runner.model.ops.platform.queues_work
        self._rested_at = 0.0

    def beside(self, runner: Runner, weights: object) -> "DiskCache":
        """For a draft model, whose cache is cleared and closed with this one."""
        self._drafters.append(DiskCache(self._folder, runner, weights, self))
        return self._drafters[-1]

    def add_to_pages(self, state: State, more: Tensor, weights: object) -> None:
        """For a drafter whose pages have this cache's numbers, and that keeps a row of `more` for each, or none."""
        self._key = key_of([], self._key, weights)
        self._tensors["pages"] += _by_pool(state)["pages"] + ([more[None]] if len(more) else [])

    def has(self, pool: Pool, digest: bytes) -> bool:
        return self._name(pool, digest) in self._folder

    def load(self, entries: Sequence[tuple[Pool, bytes, int]]) -> list[bool]:
        results = [self._readers.submit(partial(self._read, *each)) for each in entries]
        return [bool(each.result()) for each in results]

    def keep(self, pools: Sequence[Pool], used_at: Mapping[bytes, int]) -> None:
        if self._writer.jobs.qsize() < _BACKLOG:
            self._writer.submit(partial(self._write, pools, used_at))

    def clear(self) -> None:
        """Delete the entries of this model and of its drafters. Other models' stay."""
        self._writer.wait()
        for each in (self, *self._drafters):
            self._folder.delete(each._key)

    def close(self) -> None:
        """Finish writing."""
        self._writer.close()
        self._readers.close()

    def _read(self, pool: Pool, digest: bytes, entry: int) -> bool:
        data, parts = _staged(self._tensors[pool.name], entry)
        if is_whole := self._folder.read(self._name(pool, digest), data):
            for cached, staged in parts:
                cached.copy_(staged)
        return is_whole

    def _write(self, pools: Sequence[Pool], used_at: Mapping[bytes, int]) -> None:
        for digest, when in used_at.items():
            for pool in pools:
                name, began = self._name(pool, digest), time.thread_time()
                if self._folder.wants(name, when) and (found := pool.locate(digest)):
                    data, parts = _staged(self._tensors[pool.name], found.entry)
                    for cached, staged in parts:
                        staged.copy_(cached)
                    if pool.locate(digest) == found:  # or else the engine may have written over it meanwhile
                        self._folder.write(name, data, when)
                    if self._shares_cores:
                        self._rest(time.thread_time() - began, pools[0], digest)

    def _rest(self, worked: float, pages: Pool, digest: bytes) -> None:
        """Keep to `_WRITING_SHARE`, taken over a second. The rest ends with the last request, or at a reset."""
        self._rested_at = max(self._rested_at, time.monotonic() - 1) + worked / _WRITING_SHARE
        while pages.used and digest in pages:
            if time.monotonic() >= self._rested_at:
                return
            time.sleep(0.02)
        self._rested_at = 0.0

    def _name(self, pool: Pool, digest: bytes) -> str:
        return f"{self._key}-{digest.hex()}-{pool.name.replace(' ', '-')}"


class _Threads:
    """They take jobs in order. Unlike a `ThreadPoolExecutor`, they go on once a program's main thread has ended."""

    def __init__(self, count: int) -> None:
        self.jobs: _Jobs = SimpleQueue()
        self._threads = [Thread(target=_work, args=[self.jobs], name="forerun-disk", daemon=True) for _ in range(count)]
        self._stop = weakref.finalize(self, self.jobs.put, None)  # also if the engine fails to load
        for thread in self._threads:
            thread.start()

    def submit(self, job: Callable[[], object]) -> Future[object]:
        self.jobs.put((job, result := Future[object]()))
        return result

    def wait(self) -> None:
        """Until all jobs so far are done, if there is one thread."""
        self.submit(lambda: None).result()

    def close(self) -> None:
        self._stop()
        for thread in self._threads:
            thread.join()


def _work(jobs: _Jobs) -> None:
    """A job that fails gives None."""
    set_own_torch_threads(1)
    while taken := jobs.get():
        try:
            taken[1].set_result(taken[0]())
        except Exception:
            logger.exception("The prefix cache on disk failed, which costs only time.")
            taken[1].set_result(None)
        del taken  # or else an idle thread would keep the cache alive
    jobs.put(None)


def _by_pool(state: State) -> dict[str, list[Tensor]]:
    """The tensors whose second axis each pool numbers."""
    tensors = {"pages": [], "window pages": [], "saved states": [each.committed for each in state.recurrent.values()]}
    for kind, pages in state.pages.items():
        tensors["window pages" if kind.window else "pages"] += [pages.keys, pages.values]
    return tensors


def _staged(tensors: Sequence[Tensor], entry: int) -> tuple[memoryview, list[tuple[Tensor, Tensor]]]:
    """Room on the host for an entry's bytes, and each of its parts in the cache beside its place in that room."""
    parts = [tensor[:, entry].view(torch.uint8) for tensor in tensors]
    sizes = [part.numel() for part in parts]
    room = torch.empty(sum(sizes), dtype=torch.uint8)
    places = room.split(sizes) if sizes else []
    return room.numpy().data, [(part, place.view(part.shape)) for part, place in zip(parts, places, strict=True)]
