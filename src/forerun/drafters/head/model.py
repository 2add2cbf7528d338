"""A head beside its target, on the target's back end."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.drafters.head.continuations import CONTINUATIONS, Texts, find_continuations, without_padding
from forerun.drafters.head.folder import VOCABULARY, Head
from forerun.drafters.head.network import HeadSpec, Network, Nodes, deepest_exit
from forerun.drafters.shortlist import Shortlist, capped, shortlist_size
from forerun.errors import InputError
from forerun.ops.transfer import upload
from forerun.ops.types import Storage
from forerun.runtime.model import Model
from forerun.runtime.spec import ModelSpec, matrix_bytes


def head_spec(target: ModelSpec, exit_layer: int = 0) -> HeadSpec:
    """The sizes that a new head gets."""
    if target.last_norm is None:
        raise InputError(
            f"A head reads one residual stream, and a {target.family} model has several. "
            "Leave the speculative model at 'auto', which drafts with the model's own multi-token module."
        )
    if exit_layer and target.state_bytes:
        raise InputError("exit_layer is set, but a model with recurrent layers cannot have an early exit. Drop it.")
    if exit_layer > deepest_exit(target):
        raise InputError(f"exit_layer is {exit_layer}, but at most half of the model's {target.layers} layers may run.")
    return HeadSpec(
        hidden_size=target.hidden_size,
        taps=tuple(sorted({max(2 * target.layers // 3, 1), target.layers})),
        width=min(target.hidden_size, max(512, target.hidden_size // 4)),
        blocks=2,
        vocabulary=shortlist_size(target.vocab_size),
        exit_layer=exit_layer,
    )


def head_bytes(spec: HeadSpec, storage: Storage) -> int:
    weights = sum(map(math.prod, spec.matrices.values())) + spec.vocabulary * spec.hidden_size
    return matrix_bytes(weights, storage) + 4 * sum(map(math.prod, spec.vectors.values()))


class HeadModel:
    """It shares the target's embeddings, and copies only the rows of its output layer that the head lists."""

    def __init__(self, head: Head, target: Model, storage: Storage, pause: Callable[[], None] = lambda: None) -> None:
        """`pause` is called between the steps of packing, so that a serving engine need not wait for them all."""
        self.spec = spec = head.spec
        self.target, self.storage = target, storage
        self._network = Network(spec, head.tensors, target.ops, storage)
        self._shortlist = Shortlist(target, head.tensors[VOCABULARY], storage, pause)

    def logits(self, hidden: Tensor, depths: NDArray[np.int64], texts: Texts, exits: Tensor | None = None) -> Tensor:
        """Of the token after each text, whose last `depth + 1` tokens the target had not read when it gave `hidden`.

        A head with an early exit needs the states there. A token that is neither in the trimmed output layer nor an
        n-gram continuation gets -inf.
        """
        target, ops = self.target, self.target.ops
        found = find_continuations(texts)
        table = upload(np.column_stack([depths, found.kinds, found.tokens, without_padding(texts)]), ops.device)
        depth, kinds, continuations, tokens = table.split([1, CONTINUATIONS, CONTINUATIONS, texts.shape[1]], dim=1)
        token, best = target.rows(target.embeddings, torch.cat([tokens[:, -1], continuations[:, 0]])).split(len(texts))
        feature, bonuses = self._network.predict(Nodes(hidden, depth[:, 0], token, best, kinds[:, 0], exits))

        logits = self._shortlist.logits(feature)
        logits.scatter_(1, tokens, logits.gather(1, tokens) + bonuses[:, 1:2])  # once, however often a token occurs
        if found.kinds.any():
            rows, places = upload(np.array(found.kinds.nonzero()), ops.device)
            continued = continuations[rows, places]
            scores = capped((target.rows(target.output, continued) * feature[rows]).sum(1), target.logit_cap)
            logits[rows, continued] = scores + bonuses[rows, kinds[rows, places]]
        return logits
