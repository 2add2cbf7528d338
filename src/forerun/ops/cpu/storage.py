"""Matrices and state in the core's layouts. Tensors cross as NumPy views, which cost far less than DLPack."""

import contextlib
import math
import mmap
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.errors import ModelError
from forerun.ops.cpu import _core
from forerun.ops.types import Linear, Pages, States

FLOAT_STORAGE = {
    torch.float32: _core.Storage.float32,
    torch.float16: _core.Storage.float16,
    torch.bfloat16: _core.Storage.bfloat16,
}


@dataclass(frozen=True, eq=False)
class CoreMatrix(Linear):
    packed: _core.Weights


@dataclass(frozen=True, eq=False)
class CorePages(Pages):
    view: _core.Pages


@dataclass(frozen=True, eq=False)
class CoreStates(States):
    view: _core.States


def packed(weights: Linear) -> _core.Weights:
    assert isinstance(weights, CoreMatrix), "another back end packed this matrix"
    return weights.packed


def pages_view(pages: Pages) -> _core.Pages:
    assert isinstance(pages, CorePages), "another back end made this cache"
    return pages.view


def states_view(states: States) -> _core.States:
    assert isinstance(states, CoreStates), "another back end made this state"
    return states.view


def as_bytes(tensor: Tensor) -> NDArray[Any]:
    """NumPy has no bfloat16."""
    return tensor.view(torch.uint8).numpy()


def untouched(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Takes memory only where it is written. In huge pages, one token would take 2 MB for each layer and head."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    try:
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise ModelError(
            f"The system will not reserve memory for the cache ({error.strerror}). "
            "Lower gpu_memory_utilization or max_model_len."
        ) from error
    with contextlib.suppress(AttributeError, OSError):  # a system without transparent huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
