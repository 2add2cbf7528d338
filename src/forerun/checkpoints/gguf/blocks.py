"""Unpacks GGUF's quantized types into codes and scales, which keeps their values exactly."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from gguf.quants import IQ4_NL, Q4_K
from torch import Tensor

from forerun.checkpoints.mxfp4 import MXFP4, mxfp4_scales
from forerun.ops.blocks import BlockFormat, MatrixPart, QuantizedMatrix

_Type = GGMLQuantizationType
_Fields = dict[str, np.ndarray]
"""Fields of a `QuantizedMatrix`, with a row for each block."""

FLOATS = {_Type.F32: torch.float32, _Type.F16: torch.float16, _Type.BF16: torch.bfloat16}

_BYTES_AT_ONCE = 1 << 18  # so that the temporary arrays stay in the cache


def block_format(kind: GGMLQuantizationType) -> BlockFormat | None:
    """None for floats, and for the types that are widened to floats."""
    return _KEPT[kind].format if kind in _KEPT else None


def is_readable(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def unpack(rows: np.ndarray, kind: GGMLQuantizationType, dtype: torch.dtype) -> MatrixPart:
    """`rows` has each row's bytes. A type that has no format of ours is widened to `dtype`."""
    if kind in FLOATS:
        return torch.from_numpy(rows).view(FLOATS[kind])
    step = max(_BYTES_AT_ONCE // rows.shape[1], 1)
    fields: dict[str, Tensor] = {}
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        if kind in _KEPT:
            unpacked = _KEPT[kind].unpack(some.reshape(-1, GGML_QUANT_SIZES[kind][1]))
            pieces = {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in unpacked.items()}
        else:
            pieces = {"values": torch.from_numpy(dequantize(some, kind)).to(dtype)}
        for name, piece in pieces.items():
            if name not in fields:
                fields[name] = piece.new_empty(len(rows), piece.numel() // len(some))
            fields[name][start : start + step] = piece.view(len(some), -1)
    if kind not in _KEPT:
        return fields["values"]
    if kind == _Type.MXFP4:
        fields["scales"] = mxfp4_scales(fields["scales"])
    return QuantizedMatrix(_KEPT[kind].format, **fields)


def _bits(packed: np.ndarray, width: int, run: int) -> np.ndarray:
    """Each `run` bytes hold several runs of values that are `width` bits wide, the first run in the lowest bits."""
    words, whole_run = np.ascontiguousarray(packed).view(np.uint64), f"V{run}"
    mask = np.uint64(0x0101010101010101 * (2**width - 1))
    runs = [((words >> np.uint64(shift)) & mask).view(whole_run) for shift in range(0, 8, width)]
    return np.stack(runs, axis=2).view(np.uint8).reshape(len(packed), -1)


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].view(np.float16)


def _q8_0(blocks: np.ndarray) -> _Fields:
    return {"scales": _half(blocks, 0), "codes": blocks[:, 2:] ^ 128}


def _q4_0(blocks: np.ndarray) -> _Fields:
    """In every type with blocks of 32, the last 16 bytes hold the low four bits."""
    return {"scales": _half(blocks, 0), "codes": _bits(blocks[:, -16:], 4, 16)}


def _q4_1(blocks: np.ndarray) -> _Fields:
    return _q4_0(blocks) | {"minimums": -_half(blocks, 2)}


def _with_fifth_bits(unpack_four: Callable[[np.ndarray], _Fields]) -> Callable[[np.ndarray], _Fields]:
    def unpack_five(blocks: np.ndarray) -> _Fields:
        fields = unpack_four(blocks)
        fields["codes"] |= np.unpackbits(blocks[:, -20:-16].ravel(), bitorder="little").reshape(-1, 32) * 16
        return fields

    return unpack_five


def _q4_k(blocks: np.ndarray) -> _Fields:
    scales, minimums = Q4_K.get_scale_min(blocks[:, 4:16])
    return {
        "scales": _half(blocks, 0),
        "minimums": _half(blocks, 2),
        "group_scales": scales.view(np.int8),
        "group_minimums": minimums.view(np.int8),
        "codes": _bits(blocks[:, -128:], 4, 32),
    }


def _q5_k(blocks: np.ndarray) -> _Fields:
    fields = _q4_k(blocks)
    fields["codes"] |= _bits(blocks[:, 16:48], 1, 32) * 16
    return fields


def _q6_k(blocks: np.ndarray) -> _Fields:
    codes = _bits(blocks[:, :128], 4, 64) | _bits(blocks[:, 128:192], 2, 32) * 16
    return {"scales": _half(blocks, 208), "group_scales": blocks[:, 192:208].view(np.int8), "codes": codes}


def _iq4_xs(blocks: np.ndarray) -> _Fields:
    high = blocks[:, 2:4].view(np.uint16) >> np.arange(0, 16, 2, dtype=np.uint16) & 3
    low = blocks[:, 4:8].view(np.uint32) >> np.arange(0, 32, 4, dtype=np.uint32) & 15
    scales = (high * 16 + low).astype(np.int8) - 32
    return {"scales": _half(blocks, 0), "group_scales": scales, "codes": _bits(blocks[:, 8:], 4, 16)}


def _mxfp4(blocks: np.ndarray) -> _Fields:
    return {"scales": blocks[:, :1], "codes": _bits(blocks[:, 1:], 4, 16)}


class _Kept(NamedTuple):
    format: BlockFormat
    unpack: Callable[[np.ndarray], _Fields]


_KEPT = {
    _Type.Q8_0: _Kept(BlockFormat(8, 32, zero=128), _q8_0),
    _Type.Q4_0: _Kept(BlockFormat(4, 32, zero=8), _q4_0),
    _Type.Q4_1: _Kept(BlockFormat(4, 32, offset="minimum"), _q4_1),
    _Type.Q5_0: _Kept(BlockFormat(5, 32, zero=16), _with_fifth_bits(_q4_0)),
    _Type.Q5_1: _Kept(BlockFormat(5, 32, offset="minimum"), _with_fifth_bits(_q4_1)),
    _Type.Q4_K: _Kept(BlockFormat(4, 256, group=32, offset="minimum"), _q4_k),
    _Type.Q5_K: _Kept(BlockFormat(5, 256, group=32, offset="minimum"), _q5_k),
    _Type.Q6_K: _Kept(BlockFormat(6, 256, group=16, zero=32), _q6_k),
    _Type.IQ4_NL: _Kept(BlockFormat(4, 32, table=IQ4_NL.kvalues), _q4_0),
    _Type.IQ4_XS: _Kept(BlockFormat(4, 256, group=32, table=IQ4_NL.kvalues), _iq4_xs),
    _Type.MXFP4: _Kept(MXFP4, _mxfp4),
}
