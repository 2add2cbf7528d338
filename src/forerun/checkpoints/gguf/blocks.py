"""Unpacks GGUF's quantized types into codes and scales, which keeps their values exactly."""

from collections.abc import Callable

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from gguf.quants import IQ4_NL, Q4_K
from torch import Tensor

from forerun.checkpoints.gguf.block_fields import BlockFields, BlockType, half_at, split_bits
from forerun.checkpoints.gguf.grids import GRID_TYPES
from forerun.checkpoints.mxfp4 import MXFP4, mxfp4_scales
from forerun.ops.blocks import BlockFormat, MatrixPart, QuantizedMatrix

_Type = GGMLQuantizationType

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


def _q8_0(blocks: np.ndarray) -> BlockFields:
    return {"scales": half_at(blocks, 0), "codes": blocks[:, 2:] ^ 128}


def _q4_0(blocks: np.ndarray) -> BlockFields:
    """In every type with blocks of 32, the last 16 bytes hold the low four bits."""
    return {"scales": half_at(blocks, 0), "codes": split_bits(blocks[:, -16:], 4, 16)}


def _q4_1(blocks: np.ndarray) -> BlockFields:
    return _q4_0(blocks) | {"minimums": -half_at(blocks, 2)}


def _with_fifth_bits(unpack_four: Callable[[np.ndarray], BlockFields]) -> Callable[[np.ndarray], BlockFields]:
    def unpack_five(blocks: np.ndarray) -> BlockFields:
        fields = unpack_four(blocks)
        fields["codes"] |= np.unpackbits(blocks[:, -20:-16].ravel(), bitorder="little").reshape(-1, 32) * 16
        return fields

    return unpack_five


def _q2_k(blocks: np.ndarray) -> BlockFields:
    return {
        "scales": half_at(blocks, 80),
        "minimums": half_at(blocks, 82),
        "group_scales": (blocks[:, :16] & 15).view(np.int8),
        "group_minimums": (blocks[:, :16] >> 4).view(np.int8),
        "codes": split_bits(blocks[:, 16:80], 2, 32),
    }


def _q3_k(blocks: np.ndarray) -> BlockFields:
    codes = split_bits(blocks[:, 32:96], 2, 32) | split_bits(blocks[:, :32], 1, 32) * 4
    high = np.hstack([blocks[:, 104:108] >> shift & 3 for shift in (0, 2, 4, 6)])
    scales = (high * 16 + split_bits(blocks[:, 96:104], 4, 8)).view(np.int8) - 32
    return {"scales": half_at(blocks, 108), "group_scales": scales, "codes": codes}


def _q4_k(blocks: np.ndarray) -> BlockFields:
    scales, minimums = Q4_K.get_scale_min(blocks[:, 4:16])
    return {
        "scales": half_at(blocks, 0),
        "minimums": half_at(blocks, 2),
        "group_scales": scales.view(np.int8),
        "group_minimums": minimums.view(np.int8),
        "codes": split_bits(blocks[:, -128:], 4, 32),
    }


def _q5_k(blocks: np.ndarray) -> BlockFields:
    fields = _q4_k(blocks)
    fields["codes"] |= split_bits(blocks[:, 16:48], 1, 32) * 16
    return fields


def _q6_k(blocks: np.ndarray) -> BlockFields:
    codes = split_bits(blocks[:, :128], 4, 64) | split_bits(blocks[:, 128:192], 2, 32) * 16
    return {"scales": half_at(blocks, 208), "group_scales": blocks[:, 192:208].view(np.int8), "codes": codes}


def _iq4_xs(blocks: np.ndarray) -> BlockFields:
    high = blocks[:, 2:4].view(np.uint16) >> np.arange(0, 16, 2, dtype=np.uint16) & 3
    low = blocks[:, 4:8].view(np.uint32) >> np.arange(0, 32, 4, dtype=np.uint32) & 15
    scales = (high * 16 + low).astype(np.int8) - 32
    return {"scales": half_at(blocks, 0), "group_scales": scales, "codes": split_bits(blocks[:, 8:], 4, 16)}


def _mxfp4(blocks: np.ndarray) -> BlockFields:
    return {"scales": blocks[:, :1], "codes": split_bits(blocks[:, 1:], 4, 16)}


_KEPT = {
    _Type.Q8_0: BlockType(BlockFormat(8, 32, zero=128), _q8_0),
    _Type.Q4_0: BlockType(BlockFormat(4, 32, zero=8), _q4_0),
    _Type.Q4_1: BlockType(BlockFormat(4, 32, offset="minimum"), _q4_1),
    _Type.Q5_0: BlockType(BlockFormat(5, 32, zero=16), _with_fifth_bits(_q4_0)),
    _Type.Q5_1: BlockType(BlockFormat(5, 32, offset="minimum"), _with_fifth_bits(_q4_1)),
    _Type.Q2_K: BlockType(BlockFormat(2, 256, group=16, offset="minimum"), _q2_k),
    _Type.Q3_K: BlockType(BlockFormat(3, 256, group=16, zero=4), _q3_k),
    _Type.Q4_K: BlockType(BlockFormat(4, 256, group=32, offset="minimum"), _q4_k),
    _Type.Q5_K: BlockType(BlockFormat(5, 256, group=32, offset="minimum"), _q5_k),
    _Type.Q6_K: BlockType(BlockFormat(6, 256, group=16, zero=32), _q6_k),
    _Type.IQ4_NL: BlockType(BlockFormat(4, 32, table=IQ4_NL.kvalues), _q4_0),
    _Type.IQ4_XS: BlockType(BlockFormat(4, 256, group=32, table=IQ4_NL.kvalues), _iq4_xs),
    _Type.MXFP4: BlockType(MXFP4, _mxfp4),
    **GRID_TYPES,
}
