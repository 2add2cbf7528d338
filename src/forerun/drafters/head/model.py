"""A head beside its target, on the target's back end."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.drafters.head.echoes import ECHOES, find_echoes
from forerun.drafters.head.folder import VOCABULARY, Head
from forerun.drafters.head.network import Clues, HeadSpec, capped, deepest_exit, predict, unit_scale
from forerun.errors import InputError
from forerun.ops.types import Storage
from forerun.runtime.model import Model
from forerun.runtime.spec import ModelSpec, matrix_bytes

_ROWS_AT_ONCE = 1024  # of the output layer, as it is copied: bounds the peak of memory


def head_spec(target: ModelSpec, exit_layer: int = 0) -> HeadSpec:
    """The sizes that a new head gets."""
    if exit_layer and target.state_bytes:
        raise InputError("exit_layer is set, but a model with recurrent layers cannot have an early exit. Drop it.")
    if exit_layer > deepest_exit(target):
        raise InputError(f"exit_layer is {exit_layer}, but at most half of the model's {target.layers} layers may run.")
    return HeadSpec(
        hidden_size=target.hidden_size,
        taps=tuple(sorted({max(2 * target.layers // 3, 1), target.layers})),
        width=min(target.hidden_size, max(512, target.hidden_size // 4)),
        blocks=2,
        vocabulary=min(target.vocab_size, max(12288, target.vocab_size // 8)),
        exit_layer=exit_layer,
    )


def head_bytes(spec: HeadSpec, storage: Storage) -> int:
    weights = sum(map(math.prod, spec.matrices.values())) + spec.vocabulary * spec.hidden_size
    return matrix_bytes(weights, storage) + 4 * sum(map(math.prod, spec.vectors.values()))


class HeadModel:
    """It shares the target's embeddings, and copies only the rows of its output layer that the head lists."""

    def __init__(self, head: Head, target: Model, storage: Storage) -> None:
        self.spec = spec = head.spec
        self.target = target
        ops = target.ops
        self._matrices = {name: ops.pack([head.tensors[name]], storage) for name in spec.matrices}
        self._vectors = {name: head.tensors[name].to(ops.device, torch.float32, copy=True) for name in spec.vectors}
        self._vocabulary = head.tensors[VOCABULARY].to(ops.device, torch.int64, copy=True)
        rows = torch.empty(spec.vocabulary, spec.hidden_size, dtype=torch.float16)
        for part, tokens in zip(rows.split(_ROWS_AT_ONCE), self._vocabulary.split(_ROWS_AT_ONCE), strict=True):
            part.copy_(target.rows(target.output, tokens))
        self._output = ops.pack([rows], storage)

    def logits(
        self, hidden: Tensor, lags: Sequence[int], texts: Sequence[NDArray[np.int64]], exits: Tensor | None = None
    ) -> Tensor:
        """Of the token after each text, whose last `lag + 1` tokens the target had not read when it gave `hidden`.

        A head with an early exit needs the states there. A token that is neither in the trimmed output layer nor an
        echo gets -inf.
        """
        target, ops, count = self.target, self.target.ops, len(texts)
        table = [
            (text[-1], lag, *echoes.tokens, *echoes.kinds)
            for text, lag, echoes in zip(texts, lags, map(find_echoes, texts), strict=True)
        ]
        tokens, depths, echoes, kinds = self._on_device(np.array(table)).split([1, 1, ECHOES, ECHOES], dim=1)
        token, echo = target.rows(target.embeddings, torch.cat([tokens[:, 0], echoes[:, 0]])).split(count)
        clues = Clues(
            unit_scale(hidden), depths[:, 0], token, echo, kinds[:, 0], None if exits is None else unit_scale(exits)
        )
        feature, bonuses = predict(self.spec, lambda name, x: ops.linear(x, self._matrices[name]), self._vectors, clues)

        logits = feature.new_full((count, target.spec.vocab_size), -math.inf)
        logits.index_copy_(1, self._vocabulary, capped(ops.linear(feature, self._output), target.logit_cap))
        for row, text in enumerate(texts):
            logits[row, self._on_device(text)] += bonuses[row, 1]  # once for a token, however often it occurs
        rows, places = kinds.nonzero(as_tuple=True)
        if len(rows):
            echoed = echoes[rows, places]
            scores = capped((target.rows(target.output, echoed) * feature[rows]).sum(1), target.logit_cap)
            logits[rows, echoed] = scores + bonuses[rows, kinds[rows, places]]
        return logits

    def _on_device(self, array: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(array).to(self.target.ops.device)
