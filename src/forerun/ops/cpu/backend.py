"""`Ops` on the C++ core."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.errors import InputError
from forerun.ops.base import Executable, MappingOps
from forerun.ops.blocks import MatrixPart
from forerun.ops.cpu import _core
from forerun.ops.cpu.packing import pack
from forerun.ops.cpu.program import CoreProgram
from forerun.ops.cpu.seats import seats_for
from forerun.ops.cpu.storage import (
    FLOAT_STORAGE,
    CoreMatrix,
    CorePages,
    CoreStates,
    as_bytes,
    packed,
    pages_view,
    states_view,
    untouched,
)
from forerun.ops.cpu.thread_count import timed_threads
from forerun.ops.parameters import Parameters
from forerun.ops.program import Program
from forerun.ops.state import Convolution, KeyValues, Recurrence, Recurrent
from forerun.ops.threads import available_threads, threads_from_environment
from forerun.ops.topology import allowed_cores
from forerun.ops.types import HEAD_SCALE_BYTES, Activation, Choices, Linear, Pages, RowSamplingParams, States, Storage
from forerun.paging.layout import PAGE_SLOTS, StateSlots
from forerun.step import MAX_GUESSES

_BUILD = hashlib.sha256(Path(_core.__file__).read_bytes()).hexdigest()
"""No change of layout can leave this as it was. It is read at import, since an upgrade may replace the file later."""


class CpuOps(MappingOps):
    """`isa` defaults to FORERUN_ISA, and `threads` to FORERUN_NUM_THREADS; else each is the fastest here."""

    name = "cpu"
    # Five bits guess as well as eight, within a percentage point. Four miss five more tokens in a hundred.
    draft_model_storage = "int5"

    def __init__(self, isa: str | None = None, threads: int | None = None) -> None:
        supported = _core.instruction_sets()
        self.isa = isa or os.environ.get("FORERUN_ISA") or supported[0]
        if self.isa not in supported:
            raise InputError(f"This machine has no kernels for {self.isa!r}. Choose from {', '.join(supported)}.")
        cores = tuple(allowed_cores())
        self.threads = threads or threads_from_environment() or timed_threads(self.isa, available_threads(), cores)
        self.device = torch.device("cpu")
        self.layout = f"{self.isa} {_BUILD}"
        self._core = _core.Core(self.isa, seats_for(self.threads, cores))

    def pack(
        self, parts: Sequence[MatrixPart], storage: Storage, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        weights = pack(self._core, parts, storage, bias, activation)
        return CoreMatrix(parts[0].shape[1], weights.outputs, activation, storage, weights.nbytes, weights)

    def export(self, matrix: Linear) -> tuple[str, list[NDArray[np.uint8]]]:
        weights = packed(matrix)
        description = json.dumps([matrix.inputs, matrix.activation, matrix.storage, weights.describe().hex()])
        return description, weights.memory()

    def adopt(self, description: str, memory: Sequence[NDArray[np.uint8]]) -> Linear:
        inputs, activation, storage, pieces = json.loads(description)
        weights = self._core.adopt(bytes.fromhex(pieces), memory)
        return CoreMatrix(inputs, weights.outputs, activation, storage, weights.nbytes, weights)

    def bind(self, program: Program, parameters: Parameters) -> Executable:
        return CoreProgram(self._core, program, parameters)

    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        out = np.empty((tokens.shape[0], table.inputs), np.float32)
        self._core.embed(packed(table), tokens.contiguous().numpy(), out)
        return torch.from_numpy(out)

    def linear(self, x: Tensor, weights: Linear) -> Tensor:
        y = torch.empty(x.shape[0], weights.outputs, dtype=torch.float32)
        self._core.linear(x.contiguous().numpy(), packed(weights), y.numpy())
        return y

    def _new_pages(self, kind: KeyValues, layers: int, pages: int, dtype: torch.dtype) -> Pages:
        # In memory a head's pages follow one another, so that a sequence's keys tend to be one stream.
        scales = 2 * HEAD_SCALE_BYTES if dtype == torch.int8 else 0  # a page of keys has those of its values too
        keys = untouched((layers, kind.kv_heads, pages, kind.head_dim + scales, PAGE_SLOTS), dtype)
        values = untouched((layers, kind.kv_heads, pages, PAGE_SLOTS, self._core.value_dim(kind.head_dim)), dtype)
        view = _core.Pages(as_bytes(keys), as_bytes(values), _core.Storage.int8 if scales else FLOAT_STORAGE[dtype])
        return CorePages(keys.transpose(1, 2), values.transpose(1, 2), view)

    def new_states(self, kind: Recurrent, layers: int, running: int, saved: int) -> States:
        if isinstance(kind, Recurrence):
            kind = Recurrence(kind.heads, kind.key_dim, self._core.value_dim(kind.value_dim))
        committed = untouched((layers, running + saved, kind.state_floats), torch.float32)
        records = untouched((layers, running, MAX_GUESSES, kind.record_floats), torch.float32)
        return CoreStates(committed, records, _core.States(committed.numpy(), records.numpy()))

    def move(self, pages: Pages, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self._core.move(pages_view(pages), sources, destinations)

    def advance(self, kind: Recurrent, states: States, slots: StateSlots, end: int, path: Sequence[int]) -> None:
        view = states_view(states)
        if isinstance(kind, Convolution):
            self._core.advance_convolution(view, slots, end, path, (kind.channels, kind.width))
        else:
            self._core.advance_recurrence(view, slots, end, path, (kind.heads, kind.key_dim, kind.value_dim))

    def sample(self, logits: Tensor, draws: Sequence[RowSamplingParams], count: int = 1) -> Choices:
        tokens, scores = np.empty((len(draws), count), np.int64), np.empty((len(draws), count), np.float32)
        self._core.sample(logits.contiguous().numpy(), draws, tokens, scores)
        return Choices(tokens, scores)
