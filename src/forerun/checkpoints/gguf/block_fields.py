"""What the readers of GGUF's quantized types share. Each takes the bytes of many blocks, one to a row."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from forerun.ops.blocks import BlockFormat

BlockFields = dict[str, np.ndarray]
"""Fields of a `QuantizedMatrix`, with a row for each block."""


class BlockType(NamedTuple):
    format: BlockFormat
    unpack: Callable[[np.ndarray], BlockFields]


def split_bits(packed: np.ndarray, width: int, run: int) -> np.ndarray:
    """Each `run` bytes hold several runs of values that are `width` bits wide, the first run in the lowest bits."""
    words, whole_run = np.ascontiguousarray(packed).view(np.uint64), f"V{run}"
    mask = np.uint64(0x0101010101010101 * (2**width - 1))
    runs = [((words >> np.uint64(shift)) & mask).view(whole_run) for shift in range(0, 8, width)]
    return np.stack(runs, axis=2).view(np.uint8).reshape(len(packed), -1)


def half_at(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].view(np.float16)
