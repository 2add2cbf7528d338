"""How learning divides the memory that it may use, and gives it back."""

import gc
import math
from typing import NamedTuple

from forerun.drafters.head.network import HeadSpec
from forerun.errors import ForerunError
from forerun.ops.host_memory import trim_heap
from forerun.ops.platform import Platform
from forerun.ops.types import Storage
from forerun.paging.layout import CacheSizes, pages_for
from forerun.runtime.footprint import Footprint
from forerun.runtime.spec import ModelSpec
from forerun.training.frozen_target import kept_rows
from forerun.training.pausing import Pauser
from forerun.training.split import VALIDATION_TOKENS

_ROW_OVERHEAD = 900  # bytes of a row beside its hidden states: its likeliest tokens, and its entries in `TokenTable`
_PARAMETER_BYTES = 52  # a weight, its gradient and moments, a checkpoint that is being read, and three more heads
_STEP_ROWS = 24_000  # a step of fitting takes about as much as this many rows of a table in 16 bits
_OVERHEAD = 160 << 20  # PyTorch's optimizer, autograd and kernels, and what the allocator wastes
_LOGIT_ROWS = 1024  # of floats, for a pass's logits and the copies that scoring makes
_REQUESTS_SHARE = 0.35  # of what a fit leaves
_LEAST_ROWS = 16_000  # of examples in memory: the first fits, of the target's text and of requests, need as many
_TEXT_PAGES = pages_for(192)  # for a text under way, on average
_LEAST_TEXTS, _MOST_TEXTS = 3, 32


def row_bytes(spec: HeadSpec) -> int:
    """The memory of one token of an example."""
    return 2 * (len(spec.taps) + bool(spec.exit_layer)) * spec.hidden_size + _ROW_OVERHEAD


class Shares(NamedTuple):
    """Requests' examples keep their share for good. Generating and fitting take turns, so each has all the rest."""

    request_bytes: int
    window_tokens: int
    """Of the target's own text, in memory while a head is fitted."""
    texts: int
    """How many the target writes at once, in a cache of their own."""
    cache: CacheSizes
    dtype: Storage
    """Of that cache."""


def divide(total: int, head: HeadSpec, target: ModelSpec, dtype: Storage) -> Shares:
    """Share out `total` bytes, or refuse them with the least that would do."""
    parameters, row = sum(map(math.prod, head.matrices.values())), row_bytes(head)
    unpacked = 2 * head.hidden_size * (_STEP_ROWS + kept_rows(target) * (1 if target.output.tied_to else 2))
    fitting = _OVERHEAD + _PARAMETER_BYTES * parameters + unpacked + 2 * VALIDATION_TOKENS * row
    writing = _OVERHEAD + 8 * parameters + 4 * _LOGIT_ROWS * target.vocab_size

    def cache(texts: int) -> CacheSizes:
        pages, states = texts * _TEXT_PAGES, texts if target.state_bytes else 0
        return CacheSizes(pages, target.window, pages if target.window else 0, states, states)

    text = Footprint.of(target, dtype, dtype).cache_bytes(cache(1))
    requests = int(_REQUESTS_SHARE * (total - fitting))
    texts = min((total - requests - writing) // text, _MOST_TEXTS)
    if total - fitting < _LEAST_ROWS * row or texts < _LEAST_TEXTS:
        for_writing = (writing + _LEAST_TEXTS * text - _REQUESTS_SHARE * fitting) / (1 - _REQUESTS_SHARE)
        least = math.ceil(max(fitting + _LEAST_ROWS * row, for_writing) / 1e8) / 10
        raise ForerunError(f"learn_memory_gb is {total / 1e9:g}, but this model needs at least {least:g}.")
    return Shares(requests, (total - fitting - requests) // row, texts, cache(texts), dtype)


def give_back(platform: Platform, pause: Pauser) -> None:
    """Return freed memory to the system, which neither glibc nor PyTorch does by itself."""
    gc.collect(1)
    platform.release_memory()
    pause.during(trim_heap)
