"""Convolutions and recurrences. A token makes a record from the state, and the record gives the next state."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.operations import Convolve, GatedDeltaRule, Recur, SelectiveScan
from forerun.ops.state import Convolution, Recurrence, Recurrent
from forerun.ops.types import Batch, States
from forerun.paging.layout import StateSlots


def convolve(
    operation: Convolve, x: Tensor, weight: Tensor, bias: Tensor | None, states: States, batch: Batch
) -> Tensor:
    def step(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
        y = (torch.cat([state, x[row]]).view(-1, x.shape[1]) * weight[:, 0].T).sum(0)
        return y if bias is None else y + bias, x[row]

    return _scan(operation, step, states, batch)


def recur(
    operation: GatedDeltaRule,
    inputs: Sequence[Tensor],
    log_rate: Tensor,
    step_bias: Tensor,
    states: States,
    batch: Batch,
) -> Tensor:
    """`inputs` are the queries, the keys, the values, beta and the step."""
    kind = operation.kind
    queries, keys = (_unit_heads(x, kind) for x in inputs[:2])
    values, beta = inputs[2].unflatten(1, (kind.heads, -1)), inputs[3].sigmoid()[..., None]
    decays = (-log_rate.exp() * functional.softplus(inputs[4] + step_bias)).exp()[..., None]

    def step(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
        recalled = decays[row] * (keys[row, :, None] @ state.view(kind.heads, kind.key_dim, -1))[:, 0]
        record = torch.cat([keys[row], beta[row] * (values[row] - recalled), decays[row]], dim=1).flatten()
        y = queries[row, :, None] @ _applied(kind, state, record).view(kind.heads, kind.key_dim, -1)
        return y.flatten() * kind.key_dim**-0.5, record

    return _scan(operation, step, states, batch)


def selective_scan(
    operation: SelectiveScan, inputs: Sequence[Tensor], vectors: Sequence[Tensor], states: States, batch: Batch
) -> Tensor:
    """`inputs` are the queries, the keys, the values and the step; `vectors` the rate, the bias and the skip."""
    kind, (log_rate, step_bias, skip) = operation.kind, vectors
    queries, keys = (_of_each_head(x, kind) for x in inputs[:2])
    values, dt = inputs[2].unflatten(1, (kind.heads, -1)), functional.softplus(inputs[3] + step_bias)[..., None]
    records = torch.cat([keys, dt * values, (-log_rate.exp()[:, None] * dt).exp()], dim=2).flatten(1)

    def step(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
        y = queries[row, :, None] @ _applied(kind, state, records[row]).view(kind.heads, kind.key_dim, -1)
        return (y[:, 0] + skip[:, None] * values[row]).flatten(), records[row]

    return _scan(operation, step, states, batch)


def advance(kind: Recurrent, states: States, slots: StateSlots, end: int, path: Sequence[int]) -> None:
    for committed, records in zip(states.committed, states.records[:, slots.own], strict=True):
        for position, guess in enumerate(path, end):
            if position == slots.save_at:
                committed[slots.save] = committed[slots.own]
            committed[slots.own] = _applied(kind, committed[slots.own], records[guess])


def _scan(
    operation: Convolve | Recur,
    step: Callable[[int, Tensor], tuple[Tensor, Tensor]],
    states: States,
    batch: Batch,
) -> Tensor:
    """`step` gives a row's result and its record, from the state before it."""
    kind, committed = operation.kind, states.committed[operation.layer]
    positions, masks = batch.positions.tolist(), batch.masks.tolist()
    out = committed.new_zeros(len(positions), operation.out.width)
    for (own, restore, save, save_at), rows in zip(batch.states.tolist(), pairwise(batch.starts.tolist()), strict=True):
        if own < 0:
            continue
        records = states.records[operation.layer, own]
        if restore >= 0:
            committed[own] = committed[restore]
        for row in range(*rows):
            if masks[row]:
                *ancestors, guess = (bit for bit in range(masks[row].bit_length()) if masks[row] >> bit & 1)
                state = committed[own]
                for ancestor in ancestors:
                    state = _applied(kind, state, records[ancestor])
                out[row], records[guess] = step(row, state)
                continue
            if positions[row] == 0:
                committed[own] = 0
            if positions[row] == save_at:
                committed[save] = committed[own]
            out[row], record = step(row, committed[own])
            committed[own] = _applied(kind, committed[own], record)
    return out


def _applied(kind: Recurrent, state: Tensor, record: Tensor) -> Tensor:
    if isinstance(kind, Convolution):
        return torch.cat([state, record])[kind.channels :]
    key, update, decay = record.view(kind.heads, -1).split([kind.key_dim, kind.value_dim, 1], dim=1)
    return (state.view(kind.heads, kind.key_dim, -1) * decay[..., None] + key[..., None] * update[:, None]).flatten()


def _of_each_head(x: Tensor, kind: Recurrence) -> Tensor:
    heads = x.unflatten(1, (-1, kind.key_dim))
    return heads.repeat_interleave(kind.heads // heads.shape[1], dim=1)


def _unit_heads(x: Tensor, kind: Recurrence) -> Tensor:
    heads = _of_each_head(x, kind)
    return heads * (heads.square().sum(2, keepdim=True) + 1e-6).rsqrt()
