"""Rotation, and attention over pages."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from forerun.ops.operations import Attend, Rotary, Select, Store
from forerun.ops.state import KeyValues
from forerun.ops.types import HEAD_SCALE_BYTES, LONG_TEXT, Batch, Pages
from forerun.paging.layout import PAGE_SLOTS


def rotate(x: Tensor, head_dim: int, rotary: Rotary, positions: Tensor) -> Tensor:
    frequencies = x.new_tensor(rotary.short_and_long)
    angles = ((positions % LONG_TEXT).float()[:, None] * frequencies[positions // LONG_TEXT])[:, None]
    cos, sin, pairs = angles.cos() * rotary.gain, angles.sin() * rotary.gain, len(rotary.frequencies)
    first, second, rest = x.unflatten(1, (-1, head_dim)).split([pairs, pairs, head_dim - 2 * pairs], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2).flatten(1)


def store(operation: Store, keys: Tensor, values: Tensor, pages: Pages, batch: Batch) -> None:
    for table, rows in _sequences(batch, operation.kind):
        own = batch.slots[rows]
        for stored, new in ((pages.keys[operation.layer], keys), (pages.values[operation.layer], values)):
            heads = new[rows].unflatten(1, (-1, operation.kind.head_dim))
            stored[table[own // PAGE_SLOTS], :, own % PAGE_SLOTS] = _rounded(heads, stored.dtype)


def attend(
    operation: Attend, queries: Tensor, sinks: Tensor | None, selection: Tensor | None, pages: Pages, batch: Batch
) -> Tensor:
    kind, results = operation.kind, []
    for table, rows in _sequences(batch, kind):
        slots = torch.arange(int(batch.slots[rows].max()) + 1, device=queries.device)
        visible = _visible(slots, batch, rows, operation.window)
        if selection is not None:
            visible &= _selected(visible, selection[rows].long(), operation.group)
        seen = visible.any(0)  # the other slots may hold NaN
        slots, visible = slots[seen], visible[:, seen]
        keys, values = (
            _widened(stored[operation.layer, table[slots // PAGE_SLOTS], :, slots % PAGE_SLOTS])
            for stored in (pages.keys, pages.values)
        )
        grouped = queries[rows].unflatten(1, (kind.kv_heads, -1, kind.head_dim))
        scores = torch.einsum("rkgd,skd->kgrs", grouped, keys).mul_(operation.scale).masked_fill_(~visible, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(kind.kv_heads, -1, 1, 1).expand(-1, -1, len(grouped), 1)], dim=3)
        results.append(torch.einsum("kgrs,skd->rkgd", scores.softmax(3)[..., : len(slots)], values).flatten(1))
    return torch.cat(results)


def select(operation: Select, queries: Tensor, pages: Pages, batch: Batch) -> Tensor:
    count, group = operation.out.width, operation.group
    out = torch.arange(count, dtype=torch.float32, device=queries.device).repeat(len(queries), 1)
    for table, rows in _sequences(batch, operation.kind):
        slots = torch.arange(int(batch.slots[rows].max()) + 1, device=queries.device)
        for row, visible in enumerate(_visible(slots, batch, rows, None), rows.start):
            if len(ends := slots[visible][group - 1 :: group]) > count:
                keys = _widened(pages.keys[operation.layer, table[ends // PAGE_SLOTS], 0, ends % PAGE_SLOTS])
                scores = (queries[row].view(-1, operation.kind.head_dim) @ keys.T).relu().sum(0)
                out[row] = scores.sort(descending=True, stable=True).indices[:count].sort().values
    return out


def _selected(visible: Tensor, selection: Tensor, group: int) -> Tensor:
    """[rows, slots]: which of the visible slots lie in a chosen group, or after the last whole one."""
    numbers = (visible.cumsum(1) - 1).clamp(min=0) // group
    chosen = visible.new_zeros(len(visible), visible.shape[1] + selection.shape[1]).scatter_(1, selection, True)
    return chosen.gather(1, numbers) | (numbers == visible.sum(1, keepdim=True) // group)


def _rounded(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """In int8, the bytes of a head's scale follow its numbers."""
    if dtype != torch.int8:
        return heads.to(dtype)
    scales = heads.abs().amax(2, keepdim=True) / 127
    return torch.cat([(heads / scales).nan_to_num(0, 0, 0).round().to(dtype), scales.view(dtype)], dim=2)


def _widened(heads: Tensor) -> Tensor:
    if heads.dtype != torch.int8:
        return heads.float()
    scales = heads[..., -HEAD_SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return heads[..., :-HEAD_SCALE_BYTES] * scales


def _sequences(batch: Batch, kind: KeyValues) -> Iterator[tuple[Tensor, slice]]:
    starts = batch.starts.tolist()
    for table, first, end in zip(
        batch.window_table if kind.window else batch.page_table, starts, starts[1:], strict=False
    ):
        if first < end:
            yield table, slice(first, end)


def _visible(slots: Tensor, batch: Batch, rows: slice, window: int | None) -> Tensor:
    """[rows, slots]: which slots each row sees."""
    bit = slots - batch.prefixes[rows, None]
    visible = (bit < 0) | ((batch.masks[rows, None] >> bit.clamp(0, 63)) & 1).bool()
    if window is not None:
        visible &= visible.cumsum(1) > visible.sum(1, keepdim=True) - window
    return visible
