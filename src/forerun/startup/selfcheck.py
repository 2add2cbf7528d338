"""Checks the CUDA back end on the card in hand, against the reference on the CPU. It takes a few small passes."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.checkpoints.dummy import random_tensor
from forerun.ops import Ops
from forerun.ops.noise import noise_key
from forerun.ops.operations import Norm
from forerun.ops.reference import ReferenceOps
from forerun.ops.types import Draw, Storage
from forerun.runtime.batch import Guess, Segment, build_batch
from forerun.runtime.cache import Cache
from forerun.runtime.graphs import GraphRunner, Recorder, padding
from forerun.runtime.loader import stand_in
from forerun.runtime.model import Model
from forerun.runtime.runner import Runner
from forerun.runtime.spec import ModelSpec
from forerun.step import PAGE_SLOTS

_HOST = torch.device("cpu")
_TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2}  # of the norm of a row
_FLOAT16_TOLERANCE = 8e-3
_PAGES = [5, 11, 2, 8, 0, 13, 3, 9, 6, 12, 1, 10, 4]
_LENGTH = 188  # of the text, so that the tree's positions lie on both sides of a boundary of attention
_TREE = Segment(_PAGES, _LENGTH, [7], [Guess(3, 0b1), Guess(9, 0b10), Guess(4, 0b110)])
_BUCKETS = (1, 4, 33)


class Finding(NamedTuple):
    check: str
    fault: str | None


class _Mismatch(Exception):
    pass


def self_check(
    ops: Ops, record: Recorder | None, dtype: Storage, storage: Storage, head_dim: int = 128
) -> Iterator[Finding]:
    """With a cache of `dtype` and weights of `storage`. Without `record`, graphs are not checked."""
    trial = _Trial(ops, dtype, storage, head_dim)
    checks: dict[str, Callable[[], None]] = {
        "matrix products": trial.products,
        "attention": trial.attention,
        "sampling": trial.sampling,
        "a tree's bits against plain decoding": trial.tree,
    }
    if record:
        checks["replayed graphs, and a row's bits across buckets"] = lambda: trial.graphs(record)
    for name, check in checks.items():
        try:
            check()
        except _Mismatch as mismatch:
            yield Finding(name, str(mismatch))
        except Exception as error:  # whatever a compiler or a driver may raise
            lines = str(error).strip().splitlines()
            yield Finding(name, f"{type(error).__name__}: {' '.join(dict.fromkeys(lines[:1] + lines[-1:]))}")
        else:
            yield Finding(name, None)


class _Trial:
    def __init__(self, ops: Ops, dtype: Storage, storage: Storage, head_dim: int) -> None:
        self._ops, self._reference = ops, ReferenceOps()
        self._storage = storage
        self._tolerance = max(_TOLERANCES.get(kind, _FLOAT16_TOLERANCE) for kind in (dtype, storage))
        self._spec = ModelSpec(
            family="llama",
            vocab_size=64,
            hidden_size=64,
            intermediate_size=64,
            layers=1,
            heads=4,
            kv_heads=1,
            head_dim=head_dim,
            context=len(_PAGES) * PAGE_SLOTS,
            tied=True,
            dtype=dtype,
        )

    def products(self) -> None:
        """With enough inputs to be split."""
        weights, x, gain = _random("matrix", 64, 1024), _random("x", 3, 1024), _random("norm.weight", 1024)

        def product(ops: Ops) -> Tensor:
            matrix = ops.pack(weights.chunk(2), self._storage, _random("bias", 64), "swiglu")
            return ops.linear(x.to(ops.device), matrix, Norm(gain.to(ops.device), 1e-5))

        self._compare(product(self._ops), product(self._reference))

    def attention(self) -> None:
        qkv = _random("qkv", _TREE.rows, 6 * self._spec.head_dim) * (6 * self._spec.head_dim) ** 0.5

        def attend(model: Model) -> Tensor:
            ops, pages = model.ops, self._cache(model.ops).pages
            batch = build_batch([_TREE], ops.device)
            return ops.attend(qkv.to(ops.device, copy=True), model.blocks[0].attention, pages, 0, batch)

        self._compare(attend(self._model), attend(self._reference_model))

    def sampling(self) -> None:
        draws = [Draw(), Draw(1.0, key=noise_key(0, 0, 0)), Draw(0.7, 40, 0.9, 0.01, noise_key(0, 0, 1)), Draw()]
        logits = _random("logits", len(draws), 2560) * 100
        logits[-1, -1] = math.nan
        ours, theirs = (
            [[token for token, _ in row] for row in ops.choose(logits.to(ops.device), draws, 3)]
            for ops in (self._ops, self._reference)
        )
        if ours != theirs:
            raise _Mismatch(f"it chose {ours}, where the reference chose {theirs}")

    def tree(self) -> None:
        """The deepest node is decoded again as text, after its parent has been committed."""
        runner = Runner(self._model, self._cache(self._ops))
        nodes = _logits(runner, [_TREE])
        self._compare(nodes, self._expected)
        runner.cache.commit(_PAGES, _LENGTH + 1, [1])
        _same_bits(_logits(runner, [Segment(_PAGES, _LENGTH + 2, [4])])[0], nodes[-1], "plain decoding")

    def graphs(self, record: Recorder) -> None:
        runner = GraphRunner(self._model, self._cache(self._ops), record, len(_PAGES), _BUCKETS)
        root = _TREE._replace(guesses=[])
        alone, nodes = _logits(runner, [root])[0], _logits(runner, [_TREE])
        self._compare(nodes, self._expected)
        _same_bits(nodes[0], alone, f"a bucket of {_BUCKETS[1]} rows")
        # Far from the start of a tile of rows, where it lies when alone.
        _same_bits(_logits(runner, [padding(7, 29), root])[-1], alone, f"a bucket of {_BUCKETS[2]} rows")
        _same_bits(_logits(Runner(runner.model, runner.cache), [root])[0], alone, "a pass without a graph")

    @cached_property
    def _model(self) -> Model:
        return stand_in(self._spec, self._ops, self._storage, _HOST)

    @cached_property
    def _reference_model(self) -> Model:
        return stand_in(self._spec, self._reference, self._storage, _HOST)

    @cached_property
    def _expected(self) -> Tensor:
        return _logits(Runner(self._reference_model, self._cache(self._reference)), [_TREE])

    def _cache(self, ops: Ops) -> Cache:
        """It holds a random text, then NaN. Both back ends lay a page out alike."""
        spec = self._spec
        cache = Cache(ops, spec, max(_PAGES) + 2, spec.dtype)
        for name, stored in (("keys", cache.pages.keys), ("values", cache.pages.values)):
            text = _random(name, spec.context, spec.head_dim) * spec.head_dim**0.5
            text[_LENGTH:] = math.nan
            stored.fill_(math.nan)
            stored[0, _PAGES, 0] = text.view(len(_PAGES), PAGE_SLOTS, -1).to(stored)
        return cache

    def _compare(self, ours: Tensor, theirs: Tensor) -> None:
        error = float(((ours.cpu() - theirs).norm(dim=1) / theirs.norm(dim=1)).max())
        if not error <= self._tolerance:
            raise _Mismatch(f"it differs from the reference by {error:.2g}, where {self._tolerance:g} is allowed")


def _random(name: str, *shape: int) -> Tensor:
    return random_tensor(name, shape, torch.float32, _HOST)


def _logits(runner: Runner, segments: Sequence[Segment]) -> Tensor:
    return runner.run(segments, range(sum(segment.rows for segment in segments))).cpu()


def _same_bits(first: Tensor, second: Tensor, where: str) -> None:
    if not torch.equal(first, second):
        raise _Mismatch(f"a row has other bits in {where}")
