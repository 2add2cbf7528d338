"""Reads single rows of a table of n-gram embeddings, which is far too large for memory."""

import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError
from forerun.ops.parameters import Ngrams, NgramTable

Decode = Callable[[NDArray[np.uint8]], NDArray[np.float32]]
"""From the bytes of some rows to their values."""


class Shard(NamedTuple):
    path: Path
    start: int
    rows: int


class FileRows:
    """Rows are read and not mapped, so none stays in this process's memory. The system caches those that recur."""

    def __init__(self, shards: Sequence[Shard], row_bytes: int, decode: Decode) -> None:
        self._row_bytes, self._decode = row_bytes, decode
        files = {path: self._open(path) for path in dict.fromkeys(shard.path for shard in shards)}
        self._paths = {file: path for path, file in files.items()}
        self._files = np.array([files[shard.path] for shard in shards])
        self._starts = np.array([shard.start for shard in shards])
        self._firsts = np.cumsum([0, *(shard.rows for shard in shards)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __call__(self, numbers: NDArray[np.int64]) -> NDArray[np.float32]:
        size, shards = self._row_bytes, np.searchsorted(self._firsts, numbers, side="right") - 1
        starts = self._starts[shards] + (numbers - self._firsts[shards]) * size
        places = list(zip(self._files[shards].tolist(), starts.tolist(), strict=True))
        if hasattr(os, "posix_fadvise"):  # the disk then fetches all the rows at once, and nothing beside them
            for file, start in places:
                os.posix_fadvise(file, start, size, os.POSIX_FADV_WILLNEED)
        data = np.empty((len(places), size), np.uint8)
        for row, (file, start) in zip(data, places, strict=True):
            if os.preadv(file, [row.data], start) < size:
                raise ModelError(f"{self._paths[file]} was cut short while the model ran. Restore it, and start again.")
        return self._decode(data)

    def _open(self, path: Path) -> int:
        file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, file)
        return file


def checked_ngrams(model: str, table: NgramTable, constants: Sequence[Sequence[int]], rows: FileRows) -> Ngrams:
    """`constants` are the multipliers, the sizes and the offsets, as the checkpoint has them."""
    multipliers, sizes, offsets = constants
    are_whole = (len(multipliers), len(sizes), len(offsets)) == (table.length, table.count, table.count)
    heads_fit = all(0 <= offset < offset + size <= len(rows) for size, offset in zip(sizes, offsets, strict=False))
    if not (are_whole and heads_fit and all(0 <= each < 2**63 for each in multipliers)):
        raise ModelError(
            f"The hashes of {table.module} in {model} do not fit its {len(rows):,} rows, so a part of it is missing "
            "or damaged. Download the model again."
        )
    return Ngrams(np.array(multipliers, np.int64), np.array(sizes), np.array(offsets), rows)
