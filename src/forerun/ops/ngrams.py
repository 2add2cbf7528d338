"""Runs `EmbedNgrams` on the host for every back end, since its table stays in a file."""

import numpy as np
import torch
from torch import Tensor

from forerun.ops.base import Ops
from forerun.ops.operations import Columns, Convolve, EmbedNgrams
from forerun.ops.parameters import Ngrams, Parameters, Part, Vector
from forerun.ops.program import Program
from forerun.ops.state import State
from forerun.ops.transfer import upload
from forerun.ops.types import Batch


class NgramEmbedder:
    """A convolution recalls a row's earlier tokens, so they follow trees, commits and the prefix cache as it does."""

    def __init__(self, ops: Ops, operation: EmbedNgrams, ngrams: Ngrams) -> None:
        self._device, self._operation, self._ngrams = ops.device, operation, ngrams
        length = operation.table.length
        self._given, self._recalled = Columns(-1, 0, length), Columns(0, 0, length)
        delays = Vector(Part("delays", (length, 1, length), (range(length),)))
        convolve = Convolve(self._recalled, self._given, operation.kind, operation.layer, delays)
        weight = torch.eye(length).flip(1)[:, None].to(ops.device)  # channel i gives its input of i tokens ago
        self._begin = ops.bind(Program((convolve,), self._recalled, (self._given,)), Parameters({}, {delays: weight}))

    def __call__(self, batch: Batch, state: State) -> Tensor:
        table, ngrams, end_token = self._operation.table, self._ngrams, self._operation.end_token
        tokens = self._last_tokens(batch, state)
        tokens[:, 1:][np.logical_or.accumulate(tokens[:, 1:] == end_token, axis=1)] = end_token
        hashes = np.bitwise_xor.accumulate(tokens * ngrams.multipliers, axis=1)[:, 1:]
        numbers = hashes.repeat(table.heads, axis=1) % ngrams.sizes + ngrams.offsets
        distinct, places = np.unique(numbers.ravel(), return_inverse=True)
        return upload(ngrams.read(distinct)[places].reshape(batch.rows, -1), self._device)

    def _last_tokens(self, batch: Batch, state: State) -> np.ndarray:
        """[rows, length], a row's own first. float32 holds them exactly, and an empty state holds end tokens."""
        end_token, frame = self._operation.end_token, self._begin(batch.rows, batch, state)
        given = (batch.arrays()[0] - end_token).astype(np.float32)[:, None].repeat(self._given.width, axis=1)
        frame.write(self._given, upload(given, self._device))
        frame.run(0, 1)
        return frame.read(self._recalled).cpu().numpy().astype(np.int64) + end_token
