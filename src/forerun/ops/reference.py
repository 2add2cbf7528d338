"""The back end in plain PyTorch: the definition of each op, and the fallback where the C++ core was not built.

PyTorch's sums depend on the batch's shape, so it promises the target's distribution but not the same bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.base import Ops
from forerun.ops.noise import gumbel
from forerun.ops.quantize import dequantize, quantize
from forerun.ops.types import Activation, Attention, Batch, Draw, Linear, Norm, Pages, Rotary, Storage
from forerun.step import PAGE_SLOTS

_ROWS_AT_ONCE = 1024  # of a matrix, widened to float32: bounds the memory of a matmul


@dataclass(frozen=True, eq=False)
class _Matrix(Linear):
    values: Tensor
    scales: Tensor | None
    bias: Tensor | None

    def rows(self, which: slice | Tensor) -> Tensor:
        if self.scales is None:
            return self.values[which].float()
        return dequantize(self.values[which], self.scales[which], self.storage)[:, : self.inputs]


class ReferenceOps(Ops):
    name = "reference"

    def __init__(self, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)

    def pack(
        self, parts: Sequence[Tensor], storage: Storage, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        matrix = torch.cat(list(parts)).to(self.device)
        if storage in ("int8", "int4"):
            values, scales = quantize(matrix, storage)
        else:
            values, scales = matrix.to(getattr(torch, storage)), None
        outputs = len(matrix) // 2 if activation == "swiglu" else len(matrix)
        nbytes = values.nbytes + (0 if scales is None else scales.nbytes)
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        return _Matrix(matrix.shape[1], outputs, activation, storage, nbytes, values, scales, bias)

    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        assert isinstance(table, _Matrix)
        return table.rows(tokens)

    def linear(self, x: Tensor, weights: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        assert isinstance(weights, _Matrix)
        x = _normalize(x, norm)
        starts = range(0, len(weights.values), _ROWS_AT_ONCE)
        y = torch.cat([x @ weights.rows(slice(start, start + _ROWS_AT_ONCE)).T for start in starts], dim=1)
        if weights.bias is not None:
            y += weights.bias
        if weights.activation == "swiglu":
            gate, up = y.chunk(2, dim=1)
            y = functional.silu(gate) * up
        elif weights.activation == "gelu_tanh":
            y = functional.gelu(y, approximate="tanh")
        return y if add_to is None else add_to.add_(y)

    def new_pages(self, layers: int, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Pages:
        keys = torch.empty(layers, pages, kv_heads, PAGE_SLOTS, head_dim, dtype=dtype, device=self.device)
        return Pages(keys, torch.empty_like(keys))

    def attend(self, qkv: Tensor, attention: Attention, pages: Pages, layer: int, batch: Batch) -> Tensor:
        heads, kv_heads = attention.heads, attention.kv_heads
        q, k, v = qkv.view(len(qkv), -1, attention.head_dim).split([heads, kv_heads, kv_heads], dim=1)
        q = _rotate(_normalize(q, attention.query_norm), attention.rotary, batch.positions)
        k = _rotate(_normalize(k, attention.key_norm), attention.rotary, batch.positions)
        keys, values = pages.keys[layer], pages.values[layer]
        results = []
        starts = batch.starts.tolist()
        for table, rows in zip(batch.page_table, map(slice, starts, starts[1:]), strict=True):
            own = batch.slots[rows]
            keys[table[own // PAGE_SLOTS], :, own % PAGE_SLOTS] = k[rows].to(keys.dtype)
            values[table[own // PAGE_SLOTS], :, own % PAGE_SLOTS] = v[rows].to(values.dtype)
            slots = torch.arange(int(own.max()) + 1, device=self.device)
            seen_keys, seen_values = (
                stored[table[slots // PAGE_SLOTS], :, slots % PAGE_SLOTS].float().transpose(0, 1)
                for stored in (keys, values)
            )
            mask = _visible(slots, batch, rows, attention.window)
            attended = functional.scaled_dot_product_attention(
                q[rows].transpose(0, 1), seen_keys, seen_values, mask, scale=attention.scale, enable_gqa=True
            )
            results.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(results)

    def move(self, pages: Pages, sources: Sequence[int], destinations: Sequence[int]) -> None:
        for stored in (pages.keys, pages.values):
            for old, new in zip(sources, destinations, strict=True):
                stored[:, new // PAGE_SLOTS, :, new % PAGE_SLOTS] = stored[:, old // PAGE_SLOTS, :, old % PAGE_SLOTS]

    def choose(self, logits: Tensor, draws: Sequence[Draw], count: int = 1) -> list[list[tuple[int, float]]]:
        return [_choose(row, draw, count) for row, draw in zip(logits.cpu(), draws, strict=True)]


def filtered(logits: Tensor, draw: Draw) -> Tensor:
    """One row of logits, with -inf for the tokens that the draw's filters drop."""
    if draw.temperature == 0 or (draw.min_p == 0 and draw.top_k <= 0 and draw.top_p == 1):
        return logits
    ranked = logits.sort(descending=True).values
    weights = ((ranked.double() - ranked[0]) / draw.temperature).exp()
    floor = ranked[weights >= draw.min_p][-1]
    if 0 < draw.top_k < len(ranked):
        floor = floor.maximum(ranked[draw.top_k - 1])
    if draw.top_p < 1:
        weights = weights * (ranked >= floor)
        floor = floor.maximum(ranked[weights.cumsum(0) - weights < draw.top_p * weights.sum()][-1])
    return logits.masked_fill(logits < floor, -math.inf)


def _choose(logits: Tensor, draw: Draw, count: int) -> list[tuple[int, float]]:
    if not logits.max().isfinite():
        return []
    scores = filtered(logits, draw).numpy()
    if draw.temperature > 0:
        scores = scores + np.float32(draw.temperature) * gumbel(draw.key, np.arange(len(scores)))
    least = np.partition(scores, -min(count, len(scores)))[-min(count, len(scores))]
    best = np.flatnonzero((scores >= least) & (scores > -math.inf))
    return [(int(token), float(scores[token])) for token in best[np.argsort(-scores[best], kind="stable")][:count]]


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.bias is None:
        return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)


def _rotate(x: Tensor, rotary: Rotary | None, positions: Tensor) -> Tensor:
    if rotary is None:
        return x
    angles = positions.float()[:, None, None] * rotary.frequencies
    cos, sin = angles.cos() * rotary.gain, angles.sin() * rotary.gain
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _visible(slots: Tensor, batch: Batch, rows: slice, window: int | None) -> Tensor:
    """[rows, slots]: which slots each row sees."""
    bit = slots - batch.prefixes[rows, None]
    visible = (bit < 0) | ((batch.masks[rows, None] >> bit.clamp(0, 63)) & 1).bool()
    if window is not None:
        visible &= visible.cumsum(1) - 1 > batch.positions[rows, None] - window
    return visible
