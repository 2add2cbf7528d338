"""`Ops` on plain PyTorch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from forerun.ops.base import Executable, Ops
from forerun.ops.blocks import BlockFormat, MatrixPart
from forerun.ops.parameters import Parameters
from forerun.ops.program import Program
from forerun.ops.reference import matrix, recurrent
from forerun.ops.reference.frame import ReferenceFrame
from forerun.ops.reference.sample import sample
from forerun.ops.state import KeyValues, Recurrent
from forerun.ops.types import (
    HEAD_SCALE_BYTES,
    NO_TOKEN,
    Activation,
    Choices,
    Linear,
    Pages,
    RowSamplingParams,
    States,
    Storage,
)
from forerun.paging.layout import PAGE_SLOTS, StateSlots


class ReferenceOps(Ops):
    name = "reference"

    def __init__(self, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)

    @staticmethod
    def packed_bytes(rows: int, inputs: int, form: BlockFormat | None, storage: Storage) -> float:
        """Each code takes a whole byte."""
        return rows * replace(form, bits=8).row_bytes(inputs) if form else Ops.packed_bytes(rows, inputs, None, storage)

    def pack(
        self, parts: Sequence[MatrixPart], storage: Storage, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        return matrix.pack(parts, storage, bias, activation, self.device)

    def bind(self, program: Program, parameters: Parameters) -> Executable:
        return lambda rows, batch, state: ReferenceFrame(program, parameters, batch, state)

    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        return matrix.rows_of(table, tokens)

    def linear(self, x: Tensor, weights: Linear) -> Tensor:
        return matrix.linear(x, weights)

    def _new_pages(self, kind: KeyValues, layers: int, pages: int, dtype: torch.dtype) -> Pages:
        width = kind.head_dim + (HEAD_SCALE_BYTES if dtype == torch.int8 else 0)
        keys = torch.empty(layers, pages, kind.kv_heads, PAGE_SLOTS, width, dtype=dtype, device=self.device)
        return Pages(keys, torch.empty_like(keys))

    def move(self, pages: Pages, sources: Sequence[int], destinations: Sequence[int]) -> None:
        for stored in (pages.keys, pages.values):
            for old, new in zip(sources, destinations, strict=True):
                stored[:, new // PAGE_SLOTS, :, new % PAGE_SLOTS] = stored[:, old // PAGE_SLOTS, :, old % PAGE_SLOTS]

    def advance(self, kind: Recurrent, states: States, slots: StateSlots, end: int, path: Sequence[int]) -> None:
        recurrent.advance(kind, states, slots, end, path)

    def sample(self, logits: Tensor, draws: Sequence[RowSamplingParams], count: int = 1) -> Choices:
        tokens, scores = np.full((len(draws), count), NO_TOKEN), np.full((len(draws), count), -np.inf, np.float32)
        for row, (own, draw) in enumerate(zip(logits.cpu(), draws, strict=True)):
            for rank, choice in enumerate(sample(own, draw, count)):
                tokens[row, rank], scores[row, rank] = choice
        return Choices(tokens, scores)
