"""Unpacks GGUF's types IQ1 to IQ3, in which a run of 4 or 8 weights is a point of a grid.

A grid's coordinates take only a few values, so each weight can have a code of its own into a table of levels. That
takes one or two more bits than the file does, and needs no kernel of its own. A code's top bit is its sign.
"""

from functools import cache

import numpy as np
from gguf import GGMLQuantizationType
from gguf.quants import IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS

from forerun.checkpoints.gguf.block_fields import BlockFields, BlockType, half_at
from forerun.ops.blocks import BlockFormat

_Grid = type[IQ1_S | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S]

_WITH_PARITY = np.frombuffer(IQ2_XXS.ksigns, np.uint8)
"""Eight signs from the first seven."""


@cache
def _points(grid: _Grid) -> np.ndarray:
    """For each point, the places of its coordinates in `grid_map`, as the bytes of one integer."""
    grid.init_grid()
    assert grid.grid is not None
    return np.searchsorted(grid.grid_map, grid.grid).astype(np.uint8).view(f"u{grid.grid_shape[1]}").ravel()


def _split(words: np.ndarray, width: int, count: int) -> np.ndarray:
    """The lowest `count` numbers of `width` bits in each word."""
    shifts = np.arange(count, dtype=words.dtype) * width
    return (words[..., None] >> shifts & 2**width - 1).reshape(len(words), -1)


def _with_high_bits(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return low | high.astype(np.uint16) << 8


def _fields(grid: _Grid, points: np.ndarray, signs: np.ndarray, scale: np.ndarray, steps: np.ndarray) -> BlockFields:
    """`signs` has a bit for each weight. A group's scale is its step's odd number."""
    sign_bit = 8 if grid in (IQ3_XXS, IQ3_S) else 4
    codes = _points(grid).take(points).view(np.uint8)
    codes |= np.unpackbits(signs.ravel(), bitorder="little").reshape(codes.shape) * sign_bit
    return {"codes": codes, "scales": scale, "group_scales": (2 * steps + 1).astype(np.int8)}


def _divided(scales: np.ndarray, divisor: int) -> np.ndarray:
    """The quotient may be too small for float16."""
    return scales.astype(np.float32) / divisor


def _iq1_s(blocks: np.ndarray) -> BlockFields:
    words = blocks[:, 34:].view(np.uint16)
    points = _with_high_bits(blocks[:, 2:34], _split(words, 3, 4))
    signs = (words >> 15).astype(np.uint8).repeat(4, axis=1) * 255
    return _fields(IQ1_S, points, signs, _divided(half_at(blocks, 0), 8), (words >> 12 & 7).repeat(2, axis=1))


def _iq1_m(blocks: np.ndarray) -> BlockFields:
    """The block's scale is spread over the top bits of the four words that hold the steps."""
    nibbles, words = _split(blocks[:, 32:48], 4, 2), blocks[:, 48:].view(np.uint16)
    scale = (words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)).sum(1, np.uint16, keepdims=True).view(np.float16)
    points = _with_high_bits(blocks[:, :32], nibbles & 7)
    return _fields(IQ1_S, points, (nibbles >> 3) * 255, _divided(scale, 8), _split(words, 3, 4))


def _iq2_xxs(blocks: np.ndarray) -> BlockFields:
    groups = blocks[:, 2:].reshape(-1, 8, 8)
    points, words = groups[..., :4].reshape(-1, 32), groups.view(np.uint32)[..., 1]
    signs, steps = _WITH_PARITY[_split(words, 7, 4)], (words >> 28).repeat(2, axis=1)
    return _fields(IQ2_XXS, points, signs, _divided(half_at(blocks, 0), 8), steps)


def _iq2_xs(blocks: np.ndarray) -> BlockFields:
    words, steps = blocks[:, 2:66].view(np.uint16), _split(blocks[:, 66:], 4, 2)
    return _fields(IQ2_XS, words & 511, _WITH_PARITY[words >> 9], _divided(half_at(blocks, 0), 8), steps)


def _iq2_s(blocks: np.ndarray) -> BlockFields:
    points = _with_high_bits(blocks[:, 2:34], _split(blocks[:, 66:74], 2, 4))
    return _fields(IQ2_S, points, blocks[:, 34:66], _divided(half_at(blocks, 0), 8), _split(blocks[:, 74:], 4, 2))


def _iq3_xxs(blocks: np.ndarray) -> BlockFields:
    words = blocks[:, 66:].view(np.uint32)
    signs = _WITH_PARITY[_split(words, 7, 4)]
    return _fields(IQ3_XXS, blocks[:, 2:66], signs, _divided(half_at(blocks, 0), 4), words >> 28)


def _iq3_s(blocks: np.ndarray) -> BlockFields:
    points = _with_high_bits(blocks[:, 2:66], _split(blocks[:, 66:74], 1, 8))
    return _fields(IQ3_S, points, blocks[:, 74:106], half_at(blocks, 0), _split(blocks[:, 106:], 4, 2))


def _signed(*magnitudes: float) -> tuple[int, ...]:
    return tuple(int(sign * magnitude) for sign in (1, -1) for magnitude in magnitudes)


# In IQ1, a coordinate is -1, 0 or 1, and the sign is that of an eighth which is added to it.
_IQ1 = BlockFormat(3, 256, group=16, table=(-7, 1, 9, 0, -9, -1, 7, 0), scale_type="float32")
_IQ2 = BlockFormat(3, 256, group=16, table=_signed(*IQ2_XXS.grid_map, 0), scale_type="float32")
_IQ3_XXS = BlockFormat(4, 256, group=32, table=_signed(*IQ3_XXS.grid_map), scale_type="float32")
_IQ3_S = BlockFormat(4, 256, group=32, table=_signed(*IQ3_S.grid_map))

GRID_TYPES = {
    GGMLQuantizationType.IQ1_S: BlockType(_IQ1, _iq1_s),
    GGMLQuantizationType.IQ1_M: BlockType(_IQ1, _iq1_m),
    GGMLQuantizationType.IQ2_XXS: BlockType(_IQ2, _iq2_xxs),
    GGMLQuantizationType.IQ2_XS: BlockType(_IQ2, _iq2_xs),
    GGMLQuantizationType.IQ2_S: BlockType(_IQ2, _iq2_s),
    GGMLQuantizationType.IQ3_XXS: BlockType(_IQ3_XXS, _iq3_xxs),
    GGMLQuantizationType.IQ3_S: BlockType(_IQ3_S, _iq3_s),
}
