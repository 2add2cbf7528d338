"""`Ops` on the C++ core. Tensors cross as NumPy views, which cost far less than PyTorch's DLPack export."""

import contextlib
import math
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.errors import InputError, ModelError
from forerun.ops.base import Ops, Stack
from forerun.ops.cpu import _core
from forerun.ops.cpu.threads import default_threads, keep_torch_serial
from forerun.ops.types import Activation, Attention, Batch, Block, Draw, Linear, Norm, Pages, Storage
from forerun.step import PAGE_SLOTS

_Array = NDArray[Any]

_FLOAT_STORAGE = {
    torch.float32: _core.Storage.float32,
    torch.float16: _core.Storage.float16,
    torch.bfloat16: _core.Storage.bfloat16,
}


@dataclass(frozen=True, eq=False)
class _Matrix(Linear):
    packed: _core.Weights


@dataclass(frozen=True, eq=False)
class _Pages(Pages):
    view: _core.Pages


class CpuOps(Ops):
    """`isa` defaults to FORERUN_ISA, or else the fastest that the machine runs."""

    name = "cpu"

    def __init__(self, isa: str | None = None, threads: int | None = None) -> None:
        supported = _core.instruction_sets()
        self.isa = isa or os.environ.get("FORERUN_ISA") or supported[0]
        if self.isa not in supported:
            raise InputError(f"This machine has no kernels for {self.isa!r}. Choose from {', '.join(supported)}.")
        self.threads = default_threads() if threads is None else threads
        self.device = torch.device("cpu")
        self._core = _core.Core(self.isa, self.threads)

    def pack(
        self, parts: Sequence[Tensor], storage: Storage, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        if not parts or any(part.ndim != 2 for part in parts):
            raise ValueError("A matrix needs one or more parts, each [outputs, inputs].")
        floats = [part if part.dtype in _FLOAT_STORAGE else part.float() for part in parts]
        sources = [(_bytes(part.detach().contiguous()), _FLOAT_STORAGE[part.dtype]) for part in floats]
        inputs = parts[0].shape[1]
        try:
            packed = self._core.pack(
                sources, inputs, _core.Storage[storage], _vector(bias), _core.Activation[activation]
            )
        except OverflowError:
            raise ModelError(
                f"The model has a weight that {storage} cannot hold: it is too large, or not a number. "
                "Load it with dtype='bfloat16' and no quantization."
            ) from None
        return _Matrix(inputs, packed.outputs, activation, storage, packed.nbytes, packed)

    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        out = np.empty((tokens.shape[0], table.inputs), np.float32)
        self._core.embed(_packed(table), tokens.contiguous().numpy(), out)
        return torch.from_numpy(out)

    def linear(self, x: Tensor, weights: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        y = torch.empty(x.shape[0], weights.outputs, dtype=torch.float32) if add_to is None else add_to.contiguous()
        self._core.linear(x.contiguous().numpy(), _packed(weights), _norm(norm), y.numpy(), add_to is not None)
        return y if add_to is None or add_to is y else add_to.copy_(y)

    def new_pages(self, layers: int, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Pages:
        # In memory a head's pages follow one another, so that a sequence's keys tend to be one stream.
        keys = _untouched((layers, kv_heads, pages, head_dim, PAGE_SLOTS), dtype)
        values = _untouched((layers, kv_heads, pages, PAGE_SLOTS, self._core.value_dim(head_dim)), dtype)
        view = _core.Pages(_bytes(keys), _bytes(values), _FLOAT_STORAGE[dtype])
        return _Pages(keys.transpose(1, 2), values.transpose(1, 2), view)

    def attend(self, qkv: Tensor, attention: Attention, pages: Pages, layer: int, batch: Batch) -> Tensor:
        keep_torch_serial()
        out = torch.empty(qkv.shape[0], attention.heads * attention.head_dim, dtype=torch.float32)
        self._core.attend(
            qkv.contiguous().numpy(), _attention(attention), _view(pages), layer, _batch(batch), out.numpy()
        )
        return out

    def move(self, pages: Pages, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self._core.move(_view(pages), sources, destinations)

    def choose(self, logits: Tensor, draws: Sequence[Draw], count: int = 1) -> list[list[tuple[int, float]]]:
        return self._core.choose(logits.contiguous().numpy(), draws, count)

    def stack(self, blocks: Sequence[Block]) -> Stack:
        bound = _core.Stack(
            [
                (
                    _norm(block.attention_norm),
                    _packed(block.qkv),
                    _attention(block.attention),
                    _packed(block.out),
                    _norm(block.mlp_norm),
                    _packed(block.up),
                    _packed(block.down),
                )
                for block in blocks
            ]
        )

        def run(x: Tensor, pages: Pages, batch: Batch, layers: range) -> None:
            keep_torch_serial()
            rows = x.contiguous()
            self._core.run(bound, layers, rows.numpy(), _view(pages), _batch(batch))
            if rows is not x:
                x.copy_(rows)

        return run


def _untouched(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Takes memory only where it is written. In huge pages, one token would take 2 MB for each layer and head."""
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


def _packed(weights: Linear) -> _core.Weights:
    assert isinstance(weights, _Matrix), "another back end packed this matrix"
    return weights.packed


def _view(pages: Pages) -> _core.Pages:
    assert isinstance(pages, _Pages), "another back end made this cache"
    return pages.view


def _bytes(tensor: Tensor) -> _Array:
    """NumPy has no bfloat16."""
    return tensor.view(torch.uint8).numpy()


def _vector(tensor: Tensor | None) -> _Array | None:
    return None if tensor is None else tensor.detach().float().contiguous().numpy()


def _norm(norm: Norm | None) -> tuple[_Array, float, _Array | None] | None:
    return None if norm is None else (norm.weight.numpy(), norm.eps, _vector(norm.bias))


def _attention(attention: Attention) -> _core.Attention:
    rotary = attention.rotary
    return _core.Attention(
        attention.heads,
        attention.kv_heads,
        attention.head_dim,
        attention.scale,
        attention.window,
        _vector(rotary.frequencies) if rotary else None,
        rotary.gain if rotary else 1.0,
        _norm(attention.query_norm),
        _norm(attention.key_norm),
    )


def _batch(batch: Batch) -> tuple[_Array, ...]:
    columns = (batch.positions, batch.slots, batch.prefixes, batch.masks, batch.starts, batch.page_table)
    return tuple(column.contiguous().numpy() for column in columns)
