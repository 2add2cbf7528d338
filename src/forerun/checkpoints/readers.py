"""Chooses the reader for a checkpoint's format. The gguf package is imported only for a model that needs it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.quantized import tensors as quantized
from forerun.checkpoints.tensors import FileTensors, TensorSource
from forerun.ops.blocks import BlockFormat
from forerun.ops.parameters import Matrix

StoredFormats = Callable[[Matrix], Sequence[BlockFormat | None]]
"""For each part of a matrix, the format in which it is read; None for floats. It can cross to another process."""


def open_tensors(checkpoint: Checkpoint, dtype: torch.dtype) -> TensorSource:
    """Fetches the weights if need be. `dtype` is for those that must be computed."""
    checkpoint.fetch_weights()
    if checkpoint.gguf:
        from forerun.checkpoints.gguf.tensors import GgufTensors

        return GgufTensors(checkpoint.gguf, dtype)
    if checkpoint.scheme:
        return quantized.QuantizedTensors(checkpoint, checkpoint.scheme, dtype)
    return FileTensors(checkpoint, dtype)


def stored_formats(checkpoint: Checkpoint) -> StoredFormats | None:
    """Needs no weights. None if all are floats."""
    if checkpoint.gguf:
        from forerun.checkpoints.gguf import tensors

        return partial(tensors.stored_formats, checkpoint.gguf)
    return partial(quantized.stored_formats, checkpoint.scheme) if checkpoint.scheme else None
