"""Causal convolutions. A state is [width - 1, channels], the oldest input first, and a record is a guess's input.

One program has some channels of one sequence to itself, so barriers are enough to order its reads and writes.
"""

import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.guesses import GUESSES, last_guess, read_slots
from forerun.ops.operations import Convolve
from forerun.ops.state import Convolution
from forerun.ops.types import Batch, States

_ROWS = tl.constexpr(16)
_CHANNELS = tl.constexpr(64)


@triton.jit
def _history(
    new: tl.tensor, state: tl.tensor, index: tl.tensor, kept: tl.tensor, channels: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Inputs by their place after the state's: `new` from 0 on, the state's `kept` before that, and then zeros.

    `state` points just past the state's last input.
    """
    old = tl.load(state + index * channels, mask & (index < 0) & (index >= -kept), other=0.0)
    return tl.where(index < 0, old, tl.load(new, mask & (index >= 0), other=0.0))


@triton.jit(do_not_specialize=["positions", "prefixes", "masks", "starts", "slots"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    committed: tl.tensor,
    records: tl.tensor,
    positions: tl.tensor,
    prefixes: tl.tensor,
    masks: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    channels: tl.int32,
    stride: tl.int32,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, channel = tl.program_id(0), tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)[None, :]
    first, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    own, source, save, save_at = read_slots(slots, sequence)
    lane, inside = tl.arange(0, _ROWS)[:, None].to(tl.int64), channel < channels
    if own < 0:
        for start in range(first, end, _ROWS):
            tl.store(out + (start + lane) * channels + channel, 0.0, (start + lane < end) & inside)
    elif first < end:
        position = tl.load(positions + first)
        texts = tl.maximum(tl.load(prefixes + end - 1) - position, 0)
        kept = tl.where((position == 0) & (texts > 0), 0, KEPT)
        text, past = x + first * stride + channel, committed + (source + 1) * KEPT * channels + channel
        own_records = records + own * GUESSES * channels + channel

        for start in range(first + texts, end, _ROWS):
            row = start + lane
            guess, live = last_guess(tl.load(masks + row, row < end, other=1)), (row < end) & inside
            tl.store(own_records + guess * channels, tl.load(x + row * stride + channel, live), live)
        tl.debug_barrier()

        for start in range(first, end, _ROWS):
            row = start + lane
            live = (row < end) & inside
            ancestry, index = tl.load(masks + row, row < end, other=0), tl.minimum(row - first, texts - 1)
            y = tl.full((_ROWS, _CHANNELS), 0, tl.float32)
            for age in tl.static_range(KEPT + 1):
                guessed, guess = ancestry != 0, last_guess(ancestry | 1)
                value = _history(text + index * stride, past, index, kept, channels, live & (ancestry == 0))
                value = tl.where(guessed, tl.load(own_records + guess * channels, live & guessed, other=0.0), value)
                y += value * tl.load(weight + channel * (KEPT + 1) + (KEPT - age), inside, other=0.0)
                ancestry &= (1 << guess) - 1
                index = tl.where(guessed, index, index - 1)
            if bias is not None:
                y += tl.load(bias + channel, inside, other=0.0)
            tl.store(out + row * channels + channel, y, live)

        place = tl.arange(0, BLOCK)[:, None]
        whole = (place < KEPT) & inside
        saving = (place < tl.where((position <= save_at) & (save_at < position + texts), KEPT, 0)) & inside
        to_keep, to_save = texts - KEPT + place, save_at - position - KEPT + place
        state = _history(text + to_keep * stride, past, to_keep, kept, channels, whole)
        saved = _history(text + to_save * stride, past, to_save, kept, channels, saving)
        tl.debug_barrier()
        tl.store(committed + (own * KEPT + place) * channels + channel, state, whole)
        tl.store(committed + (save * KEPT + place) * channels + channel, saved, saving)


@triton.jit(do_not_specialize=["length", "own", "save", "save_after", "slots", "running"])
def _advance_convolution(
    committed: tl.tensor,
    records: tl.tensor,
    path: tl.tensor,
    length: tl.int32,
    own: tl.int32,
    save: tl.int32,
    save_after: tl.int32,
    slots: tl.int32,
    running: tl.int32,
    channels: tl.int32,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    layer, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)[None, :]
    place, inside = tl.arange(0, BLOCK)[:, None], channel < channels
    whole, saving = (place < KEPT) & inside, (place < tl.where(save_after < 0, 0, KEPT)) & inside
    past = committed + (layer * slots + own + 1) * KEPT * channels + channel
    records += (layer * running + own) * GUESSES * channels + channel
    to_keep, to_save = length - KEPT + place, save_after - KEPT + place
    kept_guess = tl.load(path + to_keep, (to_keep >= 0) & (place < KEPT), other=0)
    saved_guess = tl.load(path + to_save, (to_save >= 0) & (place < KEPT), other=0)
    state = _history(records + kept_guess * channels, past, to_keep, KEPT, channels, whole)
    saved = _history(records + saved_guess * channels, past, to_save, KEPT, channels, saving)
    tl.debug_barrier()
    tl.store(committed + ((layer * slots + own) * KEPT + place) * channels + channel, state, whole)
    tl.store(committed + ((layer * slots + save) * KEPT + place) * channels + channel, saved, saving)


def convolve(
    operation: Convolve, x: Tensor, weight: Tensor, bias: Tensor | None, states: States, batch: Batch
) -> Tensor:
    kind, out = operation.kind, x.new_empty(x.shape)
    _convolve[len(batch.states), triton.cdiv(kind.channels, _CHANNELS.value)](
        *(x, weight.contiguous(), bias, out, states.committed[operation.layer], states.records[operation.layer]),
        *(batch.positions, batch.prefixes, batch.masks, batch.starts, batch.states),
        *(kind.channels, x.stride(0), *_sizes(kind)),
        enable_fp_fusion=False,
    )
    return out


def advance_convolution(kind: Convolution, states: States, path: Tensor, own: int, save: int, save_after: int) -> None:
    """Slot `save` gets the state after `save_after` of the path's guesses, unless that is -1."""
    (layers, slots, _), running = states.committed.shape, states.records.shape[1]
    _advance_convolution[layers, triton.cdiv(kind.channels, _CHANNELS.value)](
        *(states.committed, states.records, path, len(path), own, save, save_after, slots, running),
        *(kind.channels, *_sizes(kind)),
    )


def _sizes(kind: Convolution) -> tuple[int, int]:
    """How many inputs a state keeps, and that padded."""
    return kind.width - 1, triton.next_power_of_2(max(kind.width - 1, 1))
