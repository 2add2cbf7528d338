"""One file of the cache: notes in JSON, and arrays of bytes that are mapped rather than read.

In version 2, `_HEADER` is followed by `{"notes": ..., "sizes": [...]}` and then by the arrays, each padded to a
multiple of 64 bytes. The file ends with a checksum: the 128-bit XXH3 of its own name and of the XXH3 of each 2 MiB of
all that. So threads can share the checking, and a file is of no use under another entry's name.
"""

import json
import mmap
import struct
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128, xxh3_128_digest

from forerun.checkpoints.cache.huge_pages import HUGE_PAGE, ask_for_huge_pages, in_huge_pages
from forerun.files.atomic import write_atomically

Bytes = NDArray[np.uint8]

VERSION = 2
_MAGIC = b"FORERUN\0"
_HEADER = struct.Struct("<8sQQ")  # the magic, the version, and the length of the JSON
_ALIGNMENT = 64
_CHECKSUM_BYTES = 16
_CHECKED_AT_ONCE = 16 * HUGE_PAGE


class Entry(NamedTuple):
    notes: Any
    arrays: Sequence[Bytes]

    @property
    def file_bytes(self) -> int:
        return sum(map(len, _contents(self))) + _CHECKSUM_BYTES


class Damaged(Exception):
    pass


def write_entry(path: Path, entry: Entry) -> None:
    """It does not wait for the disk, since the checksum shows what a power cut has lost."""
    write_atomically(path, _with_checksum(path, _page_by_page(_contents(entry))), sync=False)


def map_entry(path: Path, threads: int = 1) -> Entry:
    """Checks every byte, which also brings it into memory. The arrays stay valid if the file is deleted or replaced."""
    with open(path, "rb") as file:
        if (size := file.seek(0, 2)) < _ALIGNMENT or size % _ALIGNMENT != _CHECKSUM_BYTES:
            raise Damaged("it has the wrong length")
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    magic, version, length = _HEADER.unpack_from(memory)
    if (magic, version) != (_MAGIC, VERSION):
        raise Damaged("it is in another format")
    ask_for_huge_pages(memory)
    data = np.frombuffer(memory, np.uint8)[:-_CHECKSUM_BYTES]
    shares = (data[start : start + _CHECKED_AT_ONCE] for start in range(0, len(data), _CHECKED_AT_ONCE))
    with ThreadPoolExecutor(threads) as pool:
        checksum = xxh3_128_digest(b"".join([path.name.encode(), *pool.map(_page_hashes, shares)]))
        if checksum != memory[-_CHECKSUM_BYTES:]:
            raise Damaged("its checksum does not match")
        memory = in_huge_pages(memory, pool)
    index = json.loads(memory[_HEADER.size : _HEADER.size + length])
    starts = accumulate(size + -size % _ALIGNMENT for size in [_HEADER.size + length, *index["sizes"]])
    arrays = [np.frombuffer(memory, np.uint8, size, start) for start, size in zip(starts, index["sizes"], strict=False)]
    return Entry(index["notes"], arrays)


def read_notes(path: Path) -> Any:
    """Quickly, and so without the checksum."""
    with open(path, "rb") as file:
        try:
            magic, version, length = _HEADER.unpack(file.read(_HEADER.size))
            if (magic, version) == (_MAGIC, VERSION) and length < path.stat().st_size:
                return json.loads(file.read(length))["notes"]
        except (struct.error, ValueError) as error:
            raise Damaged("its notes cannot be read") from error
    raise Damaged("it is in another format")


def _contents(entry: Entry) -> Iterator[Bytes]:
    index = json.dumps({"notes": entry.notes, "sizes": [len(array) for array in entry.arrays]}).encode()
    for array in (np.frombuffer(_HEADER.pack(_MAGIC, VERSION, len(index)) + index, np.uint8), *entry.arrays):
        yield array
        yield np.zeros(-len(array) % _ALIGNMENT, np.uint8)


def _page_by_page(arrays: Iterable[Bytes]) -> Iterator[Bytes]:
    """Linux keeps a file in a huge page only where one write fills it. Each result overwrites the one before."""
    page, filled = np.empty(HUGE_PAGE, np.uint8), 0
    for array in arrays:
        while len(array):
            taken, array = array[: HUGE_PAGE - filled], array[HUGE_PAGE - filled :]
            page[filled : filled + len(taken)] = taken
            filled = (filled + len(taken)) % HUGE_PAGE
            if not filled:
                yield page
    yield page[:filled]


def _with_checksum(path: Path, arrays: Iterable[Bytes]) -> Iterator[bytes | memoryview]:
    checksum = xxh3_128(path.name.encode())
    for array in arrays:
        checksum.update(_page_hashes(array))
        yield array.data
    yield checksum.digest()


def _page_hashes(data: Bytes) -> bytes:
    """XXH3 goes at the speed of memory, unlike any hash of hashlib, and lets other threads run."""
    return b"".join(xxh3_128_digest(data[start : start + HUGE_PAGE].data) for start in range(0, len(data), HUGE_PAGE))
