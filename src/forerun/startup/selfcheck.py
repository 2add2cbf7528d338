"""Checks a back end on the device in hand, against the reference on the CPU. It takes a few small passes."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.checkpoints.dummy import random_blocks, random_tensor
from forerun.config import EngineConfig
from forerun.errors import InputError, ModelError
from forerun.ops import Ops
from forerun.ops.blocks import BlockFormat
from forerun.ops.noise import noise_key
from forerun.ops.reference import ReferenceOps
from forerun.ops.transfer import HOST
from forerun.ops.types import RowSamplingParams, Storage
from forerun.paging.layout import PAGE_SLOTS, CacheSizes, StateSlots
from forerun.runtime.batch import Guess, Segment
from forerun.runtime.cache import KVCache
from forerun.runtime.loader import stand_in
from forerun.runtime.model import Model
from forerun.runtime.runner import Runner, filler
from forerun.runtime.spec import ModelSpec, Storages
from forerun.startup.check_model import WINDOW, Branch, Branches, branches_of, check_spec

logger = logging.getLogger(__name__)

GRAPHS = "replayed graphs, and a row's bits across buckets"

_TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2}  # of the norm of a row
_FLOAT16_TOLERANCE = 8e-3
_PAGES = [29 * page % 79 for page in range(77)]
_LENGTH = 1212
"""Of the text. Attention has more blocks than splits, and the tree's positions lie on both sides of a boundary."""
_TREE = Segment(_PAGES, _LENGTH, [7], [Guess(3, 0b1), Guess(9, 0b10), Guess(4, 0b110)], state=StateSlots(0))
_SIZES = CacheSizes(max(_PAGES) + 1, WINDOW, max(_PAGES) + 1, states=1)
_CONTEXT = len(_PAGES) * PAGE_SLOTS
_FREE_PAGE = min(set(range(_SIZES.pages)) - set(_PAGES))
_FILLER_ROWS = 33


class Finding(NamedTuple):
    check: str
    fault: str | None


class _Mismatch(Exception):
    pass


def checked(ops: Ops, config: EngineConfig, spec: ModelSpec) -> Ops:
    """`ops` if this model's operations pass the self-check in its formats, and else the reference back end."""
    if config.kv_cache_dtype != "auto" and not ops.has_int8_cache:
        raise InputError(
            f"The {ops.name.upper()} back end has no int8 cache. Leave out kv_cache_dtype, or choose the device cpu."
        )
    if not ops.needs_self_check:
        return ops
    dtype = config.dtype_for(spec.dtype)
    branches = branches_of(spec.part(0, config.tensor_parallel_size).body, spec.head)
    findings = self_check(ops, not config.enforce_eager, dtype, config.quantization or dtype, branches, spec.formats)
    faults = {check: f"{check} ({fault})" for check, fault in findings if fault}
    if list(faults) == [GRAPHS]:
        message = "The self-check failed on %s for %s. Passes run without graphs: more slowly, with the same text."
        logger.warning(message, ops.device, faults[GRAPHS])
        ops.can_capture = False
    elif faults:
        logger.warning(
            "The %s back end failed its self-check on %s: %s. Forerun runs on plain PyTorch there instead: much "
            "slower, and a seed's text may vary with speculation and batching. Please report this, with the output "
            "of `forerun doctor`.",
            *(ops.name.upper(), ops.device, "; ".join(faults.values())),
        )
        return ReferenceOps(ops.device)
    return ops


def check_drafter(
    ops: Ops, branches: Branches, dtype: Storage, storage: Storage, formats: Collection[BlockFormat] = ()
) -> None:
    """Raises ModelError unless a drafter's operations pass the self-check in its own formats."""
    findings = self_check(ops, False, dtype, storage, branches, formats) if ops.needs_self_check else ()
    if faults := [f"{check} ({fault})" for check, fault in findings if fault]:
        raise ModelError(
            f"In {storage}, the drafter failed the self-check on {ops.device}: {'; '.join(faults)}. "
            "Try another speculative_model_quantization, and please report this."
        )


def self_check(
    ops: Ops,
    graphs: bool,
    dtype: Storage,
    storage: Storage,
    branches: Branches,
    formats: Collection[BlockFormat] = (),
) -> Iterator[Finding]:
    """With a cache of `dtype` and weights of `storage` or in `formats`. With `graphs`, those are checked too."""
    trial = _Trial(ops, dtype, storage, [branch for some in branches.values() for branch in some])
    checks: dict[str, Callable[[], None]] = {
        **{name: partial(trial.operations, some) for name, some in branches.items()},
        "sampling": trial.sampling,
        "a tree's bits against plain decoding": trial.tree,
    }
    if formats:
        checks["the checkpoint's quantized formats"] = partial(trial.formats, formats)
    if graphs and ops.can_capture:
        checks[GRAPHS] = trial.graphs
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
    def __init__(self, ops: Ops, dtype: Storage, storage: Storage, branches: Sequence[Branch]) -> None:
        self._ops, self._reference = ops.with_graphs(None), ReferenceOps()
        self._dtype, self._storage = dtype, storage
        self._branches = branches
        self._tolerance = max(_TOLERANCES.get(kind, _FLOAT16_TOLERANCE) for kind in (dtype, storage))

    def operations(self, branches: Sequence[Branch]) -> None:
        for branch in branches:
            models = (self._build(ops, [branch]) for ops in (self._ops, self._reference))
            self._compare(*(_logits(self._runner(model), [_TREE]) for model in models))

    def formats(self, formats: Collection[BlockFormat]) -> None:
        x = _random("inputs", 3, 512) * 512**0.5
        for form in formats:
            blocks = random_blocks(form, 64, x.shape[1], generator=torch.Generator().manual_seed(0))
            product = self._ops.linear(x.to(self._ops.device), self._ops.pack([blocks], self._dtype))
            self._compare(product, x @ blocks.dequantize(torch.float32).T)

    def sampling(self) -> None:
        draws = [
            RowSamplingParams(),
            RowSamplingParams(1.0, key=noise_key(0, 0, 0)),
            RowSamplingParams(0.7, 40, 0.9, 0.01, noise_key(0, 0, 1)),
            RowSamplingParams(),
        ]
        logits = _random("logits", len(draws), 2560) * 100
        logits[-1, -1] = math.nan
        ours, theirs = (
            ops.sample(logits.to(ops.device), draws, 3).tokens.tolist() for ops in (self._ops, self._reference)
        )
        if ours != theirs:
            raise _Mismatch(f"it chose {ours}, where the reference chose {theirs}")

    def tree(self) -> None:
        """The deepest node is decoded again as text, after its parent has been committed."""
        runner = self._runner(self._model)
        nodes = _logits(runner, [_TREE])
        self._compare(nodes, self._expected)
        runner.cache.commit(_TREE, [1])
        _same_bits(_logits(runner, [_text(_LENGTH + 2, 4)])[0], nodes[-1], "plain decoding")

    def graphs(self) -> None:
        graphs = self._ops.new_graphs(_FILLER_ROWS + 1, len(_PAGES))
        assert graphs
        runner = self._runner(self._build(self._ops.with_graphs(graphs), self._branches))

        def replayed(*segments: Segment) -> Tensor:
            _logits(runner, [each._replace(text=[0] * len(each.text)) for each in segments])  # captures the graph
            if graphs.fault:
                raise _Mismatch(f"the capture failed: {graphs.fault}")
            _fill(runner.cache)  # a pass changes the recurrent state
            return _logits(runner, segments)

        root = _TREE._replace(guesses=[])
        alone, nodes = replayed(root)[0], replayed(_TREE)
        self._compare(nodes, self._expected)
        _same_bits(nodes[0], alone, "a tree's graph")
        # Far from the start of a tile of rows, where it lies when alone.
        _same_bits(replayed(filler([_FREE_PAGE], _FILLER_ROWS), root)[-1], alone, "a larger graph")
        _same_bits(_logits(self._runner(self._model), [root])[0], alone, "a pass without a graph")

    @cached_property
    def _model(self) -> Model:
        return self._build(self._ops, self._branches)

    @cached_property
    def _expected(self) -> Tensor:
        return _logits(self._runner(self._build(self._reference, self._branches)), [_TREE])

    def _build(self, ops: Ops, branches: Sequence[Branch]) -> Model:
        """The embeddings are not quantized, so that the routers multiply them exactly."""
        storages = Storages(self._storage, self._dtype, self._dtype)
        return stand_in(check_spec(branches, self._dtype, _CONTEXT), ops, storages, HOST)

    def _runner(self, model: Model) -> Runner:
        cache = KVCache(model.ops, model.spec, _SIZES, self._dtype)
        _fill(cache)
        return Runner(model, cache)

    def _compare(self, ours: Tensor, theirs: Tensor) -> None:
        error = float(((ours.cpu() - theirs).norm(dim=1) / theirs.norm(dim=1)).max())
        if not error <= self._tolerance:
            raise _Mismatch(f"it differs from the reference by {error:.2g}, where {self._tolerance:g} is allowed")


def _fill(cache: KVCache) -> None:
    """Give it a random text, and NaN wherever no row looks. Both back ends lay their state out alike."""
    for kind, pages in cache.state.pages.items():
        for name, stored in (("keys", pages.keys), ("values", pages.values)):
            text = _random(name, _CONTEXT, kind.head_dim) * kind.head_dim**0.5
            text[_LENGTH:] = text[: _LENGTH - kind.window + 1 if kind.window else 0] = math.nan
            stored.fill_(math.nan)
            stored[:, _PAGES, 0] = text.view(len(_PAGES), PAGE_SLOTS, -1).to(stored)
    for recurrent, states in cache.state.recurrent.items():
        states.committed.copy_(_random("state", recurrent.state_floats, 1).flatten())
        states.records.fill_(math.nan)


def _text(start: int, token: int) -> Segment:
    return _TREE._replace(start=start, text=[token], guesses=[])


def _random(name: str, *shape: int) -> Tensor:
    return random_tensor(name, shape, torch.float32, HOST)


def _logits(runner: Runner, segments: Sequence[Segment]) -> Tensor:
    return runner.run(segments, range(sum(segment.rows for segment in segments))).logits.cpu()


def _same_bits(first: Tensor, second: Tensor, where: str) -> None:
    if not torch.equal(first, second):
        raise _Mismatch(f"a row has other bits in {where}")
