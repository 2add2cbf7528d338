"""The gated delta rule and Mamba-2. A state is [heads, key_dim, value_dim], a record [heads, key + update + decay].

One program keeps some columns of a state in its registers, and takes a sequence's rows one after another. Text and
guesses go through the same instructions, so their sums have one order. Applying a record has no sum. A node may have
to apply its ancestors' records again, so a tree costs more here than the text that the controller times.

The programs that share a head all write a record's key and decay. They write the same bits, and each reads them back
only after its own write.
"""

from collections.abc import Mapping, Sequence

import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.elementwise import applied
from forerun.ops.cuda.guesses import GUESSES, last_guess, read_slots
from forerun.ops.operations import Recur, SelectiveScan
from forerun.ops.parameters import Vector
from forerun.ops.state import Recurrence
from forerun.ops.types import Batch, States

_ELEMENTS = 4096  # of a state, for one program
_MOST_COLUMNS = 32


@triton.jit
def _axes(HEADS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The heads, the elements of a key and the columns that this program has."""
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None, None]
    return head, tl.arange(0, KEYS)[None, :, None], tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]


@triton.jit
def _updated(state: tl.tensor, key: tl.tensor, update: tl.tensor, decay: tl.tensor) -> tl.tensor:
    return state * decay + key * update


@triton.jit
def _replayed(
    state: tl.tensor,
    record: tl.tensor,
    live: tl.tensor,
    element: tl.tensor,
    column: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tl.tensor:
    key = tl.load(record + element, live & (element < KEY_DIM), other=0.0)
    update = tl.load(record + KEY_DIM + column, live & (column < VALUE_DIM), other=0.0)
    return _updated(state, key, update, tl.load(record + KEY_DIM + VALUE_DIM, live, other=0.0))


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # log1p(small): the quotient undoes the rounding of `rest`.
    rest = 1 + small
    return tl.where(x < 0, 0.0, x) + tl.where(rest == 1, small, tl.log(rest) * (small / (rest - 1)))


@triton.jit(do_not_specialize=["positions", "masks", "starts", "slots"])
def _recur(
    inputs: tl.tuple,
    strides: tl.tuple,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    out: tl.tensor,
    committed: tl.tensor,
    records: tl.tensor,
    positions: tl.tensor,
    masks: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    heads: tl.int32,
    group: tl.int32,
    scale: tl.float32,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `skips` it is Mamba-2, whose inputs have no beta before the step."""
    RECORD: tl.constexpr = KEY_DIM + VALUE_DIM + 1
    STEP: tl.constexpr = 4 if skips is None else 3
    queries, keys, values, steps = inputs[0], inputs[1], inputs[2], inputs[STEP]
    head, element, column = _axes(HEADS, KEYS, COLUMNS)
    live = head < heads
    in_key, in_value = live & (element < KEY_DIM), live & (column < VALUE_DIM)
    of_key, of_value = head // group * KEY_DIM + element, head * VALUE_DIM + column
    first, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    own, source, save, save_at = read_slots(slots, tl.program_id(0))
    if own < 0:
        for row in range(first, end):
            tl.store(out + tl.cast(row, tl.int64) * heads * VALUE_DIM + of_value, 0.0, in_value)
    elif first < end:
        cells, whole = committed + (head * KEY_DIM + element) * VALUE_DIM + column, in_key & in_value
        size = heads * KEY_DIM * VALUE_DIM
        own_records = records + (own * GUESSES * heads + head) * RECORD
        rate = tl.exp(tl.load(log_rates + head, live, other=0.0))
        step_bias = tl.load(step_biases + head, live, other=0.0)
        state = tl.full((HEADS, KEYS, COLUMNS), 0, tl.float32)
        if (tl.load(positions + first) | tl.load(masks + first)) != 0:
            state = tl.load(cells + source * size, whole, other=0.0)
        tl.debug_barrier()  # several threads may hold one element
        done = tl.full((), 0, tl.int64)  # the guesses that `state` holds beside the text

        for index in range(first, end):
            row = tl.cast(index, tl.int64)
            ancestry = tl.load(masks + row)
            if ancestry == 0:
                if tl.load(positions + row) == save_at:
                    tl.store(cells + save * size, state, whole)
            elif done == 0:
                tl.store(cells + own * size, state, whole)
            elif (done & ~ancestry) != 0:
                state = tl.load(cells + own * size, whole, other=0.0)
                done = tl.full((), 0, tl.int64)
            rest = ancestry & ~done
            while (rest & (rest - 1)) != 0:
                record = own_records + last_guess(rest & -rest) * heads * RECORD
                state = _replayed(state, record, live, element, column, KEY_DIM, VALUE_DIM)
                rest &= rest - 1

            query = tl.load(queries + row * strides[0] + of_key, in_key, other=0.0)
            key = tl.load(keys + row * strides[1] + of_key, in_key, other=0.0)
            value = tl.load(values + row * strides[2] + of_value, in_value, other=0.0)
            step = _softplus(tl.load(steps + row * strides[STEP] + head, live, other=0.0) + step_bias)
            decay = tl.exp(-rate * step)
            if skips is None:
                query, key = _unit(query), _unit(key)
                beta = applied(tl.load(inputs[3] + row * strides[3] + head, live, other=0.0), "sigmoid")
                update = beta * (value - decay * tl.sum(key * state, 1, keep_dims=True))
            else:
                update = step * value
            state = _updated(state, key, update, decay)
            result = tl.sum(query * state, 1, keep_dims=True)
            result = result * scale if skips is None else result + tl.load(skips + head, live, other=0.0) * value
            tl.store(out + row * heads * VALUE_DIM + of_value, result, in_value)

            done = ancestry
            if ancestry != 0:
                written = own_records + last_guess(ancestry) * heads * RECORD
                tl.store(written + element, key, in_key)
                tl.store(written + KEY_DIM + column, update, in_value)
                tl.store(written + KEY_DIM + VALUE_DIM, decay, live)
                tl.debug_barrier()  # other threads read the record and the committed state
        if done == 0:
            tl.store(cells + own * size, state, whole)


@triton.jit(do_not_specialize=["length", "own", "save", "save_after", "slots", "running"])
def _advance_recurrence(
    committed: tl.tensor,
    records: tl.tensor,
    path: tl.tensor,
    length: tl.int32,
    own: tl.int32,
    save: tl.int32,
    save_after: tl.int32,
    slots: tl.int32,
    running: tl.int32,
    heads: tl.int32,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    RECORD: tl.constexpr = KEY_DIM + VALUE_DIM + 1
    layer, size = tl.program_id(0).to(tl.int64), heads * KEY_DIM * VALUE_DIM
    head, element, column = _axes(HEADS, KEYS, COLUMNS)
    live = head < heads
    whole = live & (element < KEY_DIM) & (column < VALUE_DIM)
    cells = committed + (head * KEY_DIM + element) * VALUE_DIM + column
    records += ((layer * running + own) * GUESSES * heads + head) * RECORD
    state = tl.load(cells + (layer * slots + own) * size, whole, other=0.0)
    for depth in range(length):
        if depth == save_after:
            tl.store(cells + (layer * slots + save) * size, state, whole)
        record = records + tl.load(path + depth) * heads * RECORD
        state = _replayed(state, record, live, element, column, KEY_DIM, VALUE_DIM)
    tl.debug_barrier()  # several threads may hold one element
    tl.store(cells + (layer * slots + own) * size, state, whole)


def recur(
    operation: Recur, inputs: Sequence[Tensor], vectors: Mapping[Vector, Tensor], states: States, batch: Batch
) -> Tensor:
    """`inputs` are the operation's operands, in order."""
    kind, out = operation.kind, inputs[2].new_empty(inputs[2].shape)
    log_rate, step_bias = vectors[operation.log_rate], vectors[operation.step_bias]
    skip = vectors[operation.skip] if isinstance(operation, SelectiveScan) else None
    grid, sizes = _tiling(kind)
    _recur[len(batch.states), *grid](
        *(tuple(inputs), tuple(x.stride(0) for x in inputs), log_rate, step_bias, skip, out),
        *(states.committed[operation.layer], states.records[operation.layer]),
        *(batch.positions, batch.masks, batch.starts, batch.states),
        *(kind.heads, kind.heads * kind.key_dim // operation.keys.width, kind.key_dim**-0.5, *sizes),
        num_warps=8,
        enable_fp_fusion=False,
    )
    return out


def advance_recurrence(kind: Recurrence, states: States, path: Tensor, own: int, save: int, save_after: int) -> None:
    """Slot `save` gets the state after `save_after` of the path's guesses, unless that is -1."""
    (layers, slots, _), running = states.committed.shape, states.records.shape[1]
    grid, sizes = _tiling(kind)
    _advance_recurrence[layers, *grid](
        *(states.committed, states.records, path, len(path), own, save, save_after, slots, running, kind.heads, *sizes),
        num_warps=8,
        enable_fp_fusion=False,
    )


def _tiling(kind: Recurrence) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The programs along a state's heads and columns, and the kernels' constant sizes."""
    keys, columns = triton.next_power_of_2(kind.key_dim), min(triton.next_power_of_2(kind.value_dim), _MOST_COLUMNS)
    heads = min(max(_ELEMENTS // (keys * columns), 1), triton.next_power_of_2(kind.heads))
    grid = triton.cdiv(kind.heads, heads), triton.cdiv(kind.value_dim, columns)
    return grid, (kind.key_dim, kind.value_dim, heads, keys, columns)
