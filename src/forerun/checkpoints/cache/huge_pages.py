"""Sees that weights from a file lie in huge pages. In small ones, a pass on a virtual machine takes far longer."""

import ctypes
import mmap
import re
import sys
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path

import numpy as np

HUGE_PAGE = 2 << 20
_ENOUGH = 0.98  # of a mapping
_MADV_COLLAPSE = 25  # Linux 6.1; the mmap module has no name for it
_COPIED_AT_ONCE = 16 * HUGE_PAGE


def ask_for_huge_pages(memory: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):  # a system without transparent huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)


def in_huge_pages(mapped: mmap.mmap, pool: Executor) -> mmap.mmap:
    """A file's mapping, all of which has been read; or a copy, if only that can have huge pages."""
    if system_has_huge_pages() and not _is_huge(mapped):
        with suppress(OSError):  # not every kernel and file system can do this, which later starts profit from too
            mapped.madvise(_MADV_COLLAPSE)
        np.frombuffer(mapped, np.uint8)[::HUGE_PAGE].sum()  # maps the pages that it replaced
        if not _is_huge(mapped):
            return _copy(mapped, pool)
    # Or else an idle model's pages would be given to other files. It fails, harmlessly, beyond `ulimit -l`.
    if sys.platform == "linux":
        ctypes.CDLL(None).mlock(ctypes.c_void_p(_address(mapped)), ctypes.c_size_t(len(mapped)))
    return mapped


def _copy(mapped: mmap.mmap, pool: Executor) -> mmap.mmap:
    copy = mmap.mmap(-1, len(mapped), flags=mmap.MAP_PRIVATE)
    ask_for_huge_pages(copy)
    source, target = np.frombuffer(mapped, np.uint8), np.frombuffer(copy, np.uint8)

    def move(start: int) -> None:
        target[start : start + _COPIED_AT_ONCE] = source[start : start + _COPIED_AT_ONCE]
        mapped.madvise(mmap.MADV_DONTNEED, start, _COPIED_AT_ONCE)  # so that the process never holds both

    list(pool.map(move, range(0, len(mapped), _COPIED_AT_ONCE)))
    return copy


def system_has_huge_pages() -> bool:
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return setting.is_file() and "[never]" not in setting.read_text()


def _is_huge(mapped: mmap.mmap) -> bool:
    own = Path("/proc/self/smaps").read_bytes().partition(b"\n%08x-" % _address(mapped))[2].partition(b"VmFlags")[0]
    huge = 1024 * sum(map(int, re.findall(rb"PmdMapped: +(\d+) kB", own)))
    return huge >= _ENOUGH * (len(mapped) - len(mapped) % HUGE_PAGE)


def _address(mapped: mmap.mmap) -> int:
    return np.frombuffer(mapped, np.uint8).ctypes.data
