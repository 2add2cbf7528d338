"""Reads the metadata and the table of tensors with which a GGUF file begins.

The gguf package's reader takes seconds over a vocabulary, and trusts every size that it meets. This one does neither.
"""

import math
import mmap
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from forerun.errors import ModelError

ARCHITECTURE = "general.architecture"

_VERSIONS = (2, 3)
_LENGTH = struct.Struct("<Q")
MOST_HEADER_BYTES = 128 << 20  # the largest vocabularies take 16 MB
_MOST_ITEMS = 1 << 22
_MOST_AXES = 4


class GgufTensor(NamedTuple):
    name: str
    path: Path
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """Outermost first, as torch has it."""
    start: int
    end: int

    def map(self) -> np.ndarray:
        """Its bytes, with a row of blocks on the last axis. They stop counting as our memory when they are dropped."""
        try:
            data = np.memmap(self.path, np.uint8, mode="c", offset=self.start, shape=self.end - self.start)
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {self.name} in {self.path}: {error}.") from error
        return np.asarray(data).reshape(*self.shape[:-1], -1)


class _Unfetched(GgufTensor):
    def map(self) -> np.ndarray:
        """Ones stand in for the rotary factors, which are all that a config reads from tensors."""
        return np.ones(self.shape, np.float32).view(np.uint8)


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


def read_header(path: Path) -> Header:
    """Refuses a file that does not hold all that its header says."""
    with _mapped(path) as data:
        cursor = _Cursor(data)
        try:
            metadata, listed = cursor.header(path)
        except _Overrun:
            raise damaged(path, f"{cursor.subject} goes past the end of its header") from None
        except _Malformed as error:
            raise damaged(path, f"{cursor.subject} {error}") from None
        size = len(data)
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 8 or alignment % 8:
        raise damaged(path, "its general.alignment is not a multiple of 8")
    first = end = cursor.place + -cursor.place % alignment
    tensors = []
    for offset, name, number, shape in sorted(listed):
        tensor = _tensor(name, path, number, shape, first + offset)
        if tensor.end > size:
            raise damaged(path, f"the tensor {name} {list(shape)} ends at byte {tensor.end:,} of {size:,}")
        if tensor.start < end or offset % alignment:
            raise damaged(path, f"the tensor {name} is out of place, or the one before it is too large")
        tensors.append(tensor)
        end = tensor.end
    return Header(metadata, tensors)


def peek_header(pieces: Iterable[bytes], path: Path) -> Header | None:
    """That of a file on the hub, from as few of its first pieces as hold it. None if they do not."""
    for beginning in accumulate(pieces):
        try:
            metadata, listed = _Cursor(beginning).header(path)
        except (_Overrun, _Malformed) as error:
            if isinstance(error, _Malformed) or len(beginning) >= MOST_HEADER_BYTES:
                break
        else:
            return Header(metadata, [_Unfetched(*_tensor(name, path, kind, axes, 0)) for _, name, kind, axes in listed])
    return None


def damaged(path: Path, cause: str) -> ModelError:
    # In the hub's cache the file is a link, and deleting only that would bring the same bytes back.
    return ModelError(
        f"{path} is truncated or damaged: {cause}. Delete {path.resolve()} and download or copy it again."
    )


def _tensor(name: str, path: Path, number: int, shape: tuple[int, ...], start: int) -> GgufTensor:
    if number not in GGML_QUANT_SIZES:
        raise ModelError(
            f"The tensor {name} in {path} has the unknown type {number}. The file is damaged, or comes from a fork or "
            "a newer version of llama.cpp. Choose another quantization of the model, such as Q4_K_M."
        )
    kind = GGMLQuantizationType(number)
    weights, size = GGML_QUANT_SIZES[kind]
    if 0 in shape or shape[-1] % weights:
        raise damaged(path, f"the tensor {name} {list(shape)} does not consist of whole blocks of {kind.name}")
    return GgufTensor(name, path, kind, shape, start, start + math.prod(shape) // weights * size)


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    try:
        with open(path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from error
    except ValueError:
        raise damaged(path, "it is empty") from None
    with data:
        yield data


class _Overrun(Exception):
    pass


class _Malformed(Exception):
    pass


class _Cursor:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data = data
        self._end = min(len(data), MOST_HEADER_BYTES)
        self.place = 0
        self.subject = "its beginning"
        """What is being read, for a message."""

    def header(self, path: Path) -> tuple[dict[str, Any], list[tuple[int, str, int, tuple[int, ...]]]]:
        """The metadata, and what `tensor` gives for each tensor."""
        tensors, entries = self.begin(path)
        return dict(self.entry() for _ in range(entries)), [self.tensor() for _ in range(tensors)]

    def begin(self, path: Path) -> tuple[int, int]:
        """The numbers of tensors and of entries in the metadata."""
        if self._data[:23] == b"version https://git-lfs":
            raise ModelError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        if self._take(4) != b"GGUF":
            raise ModelError(f"{path} is not a GGUF file: it does not begin with 'GGUF'. Download or copy it again.")
        if (version := self._integer(4)) not in _VERSIONS:
            kind = "big-endian" if version and version % 2**16 == 0 else f"in version {version} of GGUF"
            raise ModelError(f"{path} is {kind}, which Forerun cannot read. Convert the model again with llama.cpp.")
        self.subject = "its number of tensors or of keys"
        return self._count(), self._count()

    def entry(self) -> tuple[str, Any]:
        self.subject = f"the key at byte {self.place:,}"
        (key,) = self._strings(1)
        self.subject = f"the value of {key[:80]}"
        if (kind := self._integer(4)) == GGUFValueType.ARRAY:
            return key, self._values(self._integer(4), self._count())
        (value,) = self._values(kind, 1)
        # The shortest decimal that gives this float32 is the number that the model's config had.
        return key, float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def tensor(self) -> tuple[int, str, int, tuple[int, ...]]:
        """Its offset, name, type and shape."""
        self.subject = f"the name of a tensor at byte {self.place:,}"
        (name,) = self._strings(1)
        self.subject = f"the tensor {name[:80]}"
        if not 1 <= (axes := self._integer(4)) <= _MOST_AXES:
            raise _Malformed(f"has {axes:,} axes")
        shape, number = self._values(GGUFValueType.UINT64, axes)[::-1], self._integer(4)
        return self._integer(8), name[:80], number, tuple(shape)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise _Malformed(f"has the unknown type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _strings(self, count: int) -> list[str]:
        data, place, strings = self._data, self.place, []
        for _ in range(count):
            start = place + _LENGTH.size
            if start > self._end or (place := start + _LENGTH.unpack_from(data, place)[0]) > self._end:
                raise _Overrun
            strings.append(data[start:place].decode(errors="replace"))
        self.place = place
        return strings

    def _count(self) -> int:
        if (count := self._integer(8)) > _MOST_ITEMS:
            raise _Malformed(f"is said to be {count:,} items long")
        return count

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        if self.place + size > self._end:
            raise _Overrun
        self.place += size
        return self._data[self.place - size : self.place]
