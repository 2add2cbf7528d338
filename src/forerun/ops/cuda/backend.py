"""`Ops` on the Triton kernels."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from forerun.ops.base import Executable, Graphs, Ops
from forerun.ops.blocks import BlockFormat, MatrixPart
from forerun.ops.cuda.agreement import Agreement
from forerun.ops.cuda.cache import move
from forerun.ops.cuda.convolve import advance_convolution
from forerun.ops.cuda.elementwise import rounded
from forerun.ops.cuda.frame import CudaFrame, aligned, current
from forerun.ops.cuda.fusion import find_fusion
from forerun.ops.cuda.graphs import BUCKETS, CudaGraphs, GraphRecorder
from forerun.ops.cuda.matrix import as_matrix, pack, stack
from forerun.ops.cuda.multiply import multiply
from forerun.ops.cuda.recur import advance_recurrence
from forerun.ops.cuda.sample import best_choices, read_choices
from forerun.ops.operations import RoPE
from forerun.ops.parameters import Parameters
from forerun.ops.program import Program
from forerun.ops.state import Convolution, KeyValues, Recurrent
from forerun.ops.transfer import upload
from forerun.ops.types import BAND, Activation, Choices, Linear, Pages, RowSamplingParams, States, Storage, step_inputs
from forerun.paging.layout import PAGE_SLOTS, StateSlots


class CudaOps(Ops):
    """Its kernels keep no buffers, so threads and graphs can share them. Only `sample` waits for the device."""

    name = "cuda"
    has_self_check = True
    has_int8_cache = False
    fast_prefill = True

    def __init__(self, device: str | torch.device = "cuda:0") -> None:
        self.device = torch.device(device)
        self.can_capture = self.needs_self_check = self.device.type == "cuda"  # and not Triton's interpreter
        self.agreement = Agreement(self.device, compares=self.device.type == "cuda")

    @property
    def arithmetic(self) -> tuple[object, ...]:
        return *super().arithmetic, triton.__version__

    def new_graphs(self, most_rows: int, most_pages: int) -> Graphs | None:
        if not self.can_capture:
            return None
        buckets = [rows for rows in BUCKETS if rows < 2 * most_rows]
        return CudaGraphs(self.device, GraphRecorder(self.device), buckets, most_pages)

    def tile_faults(self) -> dict[str, str | None]:
        return {str(tile): fault for tile, fault in self.agreement.faults.items()}

    @staticmethod
    def packed_bytes(rows: int, inputs: int, form: BlockFormat | None, storage: Storage) -> float:
        """A matrix is padded to whole bands and steps."""
        rows, inputs = rows + -rows % BAND, inputs + -inputs % step_inputs(storage)
        return rows * form.row_bytes(inputs) if form else Ops.packed_bytes(rows, inputs, None, storage)

    def pack(
        self, parts: Sequence[MatrixPart], storage: Storage, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        return pack(parts, storage, bias, activation, self.device)

    def stack(self, experts: Sequence[Linear]) -> Linear:
        with current(self.device):
            return stack([as_matrix(expert) for expert in experts])

    def bind(self, program: Program, parameters: Parameters) -> Executable:
        fusion = find_fusion(program, parameters)
        with current(self.device):
            parameters = self.agreement.with_tiles(program, parameters, fusion)
        rotaries = {operation.rotary for operation in program.operations if isinstance(operation, RoPE)}
        frequencies = {
            each: torch.tensor(each.short_and_long, dtype=torch.float32).to(self.device) for each in rotaries
        }
        return lambda rows, batch, state: CudaFrame(program, parameters, fusion, frequencies, self.device, batch, state)

    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        with current(self.device):
            return as_matrix(table).rows(tokens)

    def linear(self, x: Tensor, weights: Linear) -> Tensor:
        matrix = as_matrix(weights)
        with current(self.device):
            return multiply(rounded(aligned(x), matrix.operand), matrix, None, torch.float32)

    def _new_pages(self, kind: KeyValues, layers: int, pages: int, dtype: torch.dtype) -> Pages:
        keys = torch.empty(layers, pages, kind.kv_heads, PAGE_SLOTS, kind.head_dim, dtype=dtype, device=self.device)
        return Pages(keys, torch.empty_like(keys))

    def move(self, pages: Pages, sources: Sequence[int], destinations: Sequence[int]) -> None:
        if sources:
            with current(self.device):
                move(pages, sources, destinations)

    def advance(self, kind: Recurrent, states: States, slots: StateSlots, end: int, path: Sequence[int]) -> None:
        if not path:
            return
        guesses = upload(np.array(path, np.int64), self.device)
        save_after = slots.save_at - end if end <= slots.save_at < end + len(path) else -1
        with current(self.device):
            if isinstance(kind, Convolution):
                advance_convolution(kind, states, guesses, slots.own, slots.save, save_after)
            else:
                advance_recurrence(kind, states, guesses, slots.own, slots.save, save_after)

    def sample(self, logits: Tensor, draws: Sequence[RowSamplingParams], count: int = 1) -> Choices:
        if not draws:
            return Choices(np.empty((0, count), np.int64), np.empty((0, count), np.float32))
        with current(self.device):
            return read_choices(best_choices(logits, draws, count))
