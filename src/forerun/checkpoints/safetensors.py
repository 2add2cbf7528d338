"""Reads safetensors files one tensor at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from forerun.errors import ModelError

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LENGTH_BYTES = 8  # a file begins with the length of its JSON header


class StoredTensor(NamedTuple):
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def read(self) -> Tensor:
        """Maps this tensor's bytes alone, so that they stop counting as our memory as soon as it is dropped."""
        if self.dtype not in _DTYPES:
            kind = "FP8" if self.dtype.startswith("F8") else self.dtype
            raise ModelError(
                f"{self.name} in {self.path} is stored as {kind}, and no quantization_config says how to read that. "
                "Use the 16-bit model that it was made from, with quantization 'int8' or 'int4'."
            )
        return self.map(_DTYPES[self.dtype])

    def map(self, dtype: torch.dtype) -> Tensor:
        """The same for any type, given as one of its size."""
        data: np.ndarray = np.memmap(self.path, np.uint8, mode="c", offset=self.start, shape=self.end - self.start)
        if self.start % dtype.itemsize:  # early writers did not pad the header
            data = np.array(data)
        return torch.from_numpy(data).view(dtype).view(self.shape)


def list_tensors(path: Path) -> Iterator[StoredTensor]:
    """The file's tensors, once the safetensors library has checked its header against its size."""
    try:
        with open(path, "rb") as file, safe_open(path, "numpy"):
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
    except SafetensorError as error:
        raise ModelError(_explain_damage(path, error)) from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from error
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = (_LENGTH_BYTES + length + offset for offset in entry["data_offsets"])
        yield StoredTensor(name, path, entry["dtype"], tuple(entry["shape"]), start, end)


def _explain_damage(path: Path, error: Exception) -> str:
    with open(path, "rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            return f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
    # In the hub's cache the file is a link, and deleting only that would bring the same bytes back.
    return f"{path} is truncated or damaged ({error}). Delete {path.resolve()} and download or copy it again."
