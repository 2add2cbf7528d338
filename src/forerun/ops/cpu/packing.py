"""Hands a matrix's parts to the core. Parts that differ in format are packed apart, and then joined."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.errors import ModelError
from forerun.ops.blocks import DAMAGED, MatrixPart, QuantizedMatrix, alike, runs, widened
from forerun.ops.cpu import _core
from forerun.ops.cpu.storage import FLOAT_STORAGE, as_bytes
from forerun.ops.types import QUANTIZATION_GROUP, Activation, Storage, is_gated


def pack(
    core: _core.Core, parts: Sequence[MatrixPart], storage: Storage, bias: Tensor | None, activation: Activation
) -> _core.Weights:
    if not parts or any(len(part.shape) != 2 for part in parts):
        raise ValueError("A matrix needs one or more parts, each [outputs, inputs].")
    biases = None if bias is None else bias.detach().float().contiguous().numpy()
    if all(alike(parts[0], part) for part in parts[1:]):
        return _pack_alike(core, parts, storage, biases, activation)
    rows = sum(map(len, parts))
    if biases is not None and len(biases) != rows:
        raise ValueError("The bias needs one value for each row of the matrix.")
    pieces, start = [], 0
    for run in runs(parts, rows // 2 if is_gated(activation) else 0):
        stop = start + sum(map(len, run))
        pieces.append(_pack_alike(core, run, storage, None if biases is None else biases[start:stop], "none"))
        start = stop
    return core.join(pieces, _core.Activation[activation])


def _pack_alike(
    core: _core.Core,
    parts: Sequence[MatrixPart],
    storage: Storage,
    bias: NDArray[np.float32] | None,
    activation: Activation,
) -> _core.Weights:
    first, inputs, applied = parts[0], parts[0].shape[1], _core.Activation[activation]
    if isinstance(first, QuantizedMatrix):
        if (form := _format_of(first)).has_layout:
            fields = [_fields_of(part) for part in parts if isinstance(part, QuantizedMatrix)]
            order = None if first.order is None else first.order.contiguous().numpy()
            try:
                return core.pack_quantized(fields, inputs, form, order, bias, applied)
            except OverflowError:
                raise ModelError(DAMAGED) from None
        storage = "float32"  # which keeps the values of a format that no checkpoint uses
    floats = [part if part.dtype in FLOAT_STORAGE else part.float() for part in widened(parts, torch.float32)]
    sources = [(as_bytes(part.detach().contiguous()), FLOAT_STORAGE[part.dtype]) for part in floats]
    try:
        return core.pack(sources, inputs, _core.Storage[storage], bias, applied)
    except OverflowError:
        raise ModelError(
            f"The model has a weight that {storage} cannot hold: it is too large, or not a number. "
            "Load it with dtype='bfloat16' and no quantization."
        ) from None


def _format_of(matrix: QuantizedMatrix) -> "_core.Format":
    form, inputs = matrix.format, matrix.shape[1]
    block = form.block if form.block < inputs else inputs + -inputs % QUANTIZATION_GROUP
    offset, scale_type = _core.Offset[form.offset], _core.Storage[form.scale_type]
    return _core.Format(form.bits, block, form.group, form.zero, offset, scale_type, form.fp8, form.table or ())


def _fields_of(matrix: QuantizedMatrix) -> list[NDArray[np.uint8]]:
    offsets = matrix.zero_points if matrix.minimums is None else matrix.minimums
    fields = matrix.codes, matrix.scales, offsets, matrix.group_scales, matrix.group_minimums
    return [np.empty((len(matrix), 0), np.uint8) if each is None else _rows_as_bytes(each) for each in fields]


def _rows_as_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """A single column counts as contiguous whatever its stride, and then cannot be viewed as bytes."""
    return as_bytes(
        tensor.clone(memory_format=torch.contiguous_format) if tensor.stride(1) != 1 else tensor.contiguous()
    )
