"""Divides memory among weights and caches, before any is used."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import torch

from forerun.config import EngineConfig
from forerun.errors import InputError, ModelError
from forerun.ops import Ops
from forerun.ops.types import Storage
from forerun.runtime.sharding import Shard
from forerun.runtime.spec import ModelSpec
from forerun.startup.memory import memory_limit
from forerun.step import MAX_GUESSES, PAGE_SLOTS, pages_for

logger = logging.getLogger(__name__)

_WORKSPACE = 256 << 20  # for the activations of a pass, and the tensor being loaded
_LEAST_CONTEXT = 256  # a cache smaller than this is of no use
_USUAL_CONTEXT = 8192  # a drafter that nobody asked for must leave room for a text this long


@dataclass(frozen=True)
class Footprint:
    """What a model takes: its weights, and each page of its cache."""

    weights: int = 0
    page: int = 0

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.weights + other.weights, self.page + other.page)


class Memory(NamedTuple):
    """The bytes of one memory, and how many ranks keep their shard of the target in it."""

    total: int
    available: int
    shards: int = 1


def memory_of(ops: Ops) -> Memory:
    if ops.device.type != "cuda":
        return Memory(*memory_limit())
    torch.cuda.empty_cache()
    available, total = torch.cuda.mem_get_info(ops.device)
    return Memory(total, available)


class Budget:
    def __init__(
        self, config: EngineConfig, spec: ModelSpec, dtype: Storage, memory: Memory | None = None, working: int = 0
    ) -> None:
        """Refuses a target that does not fit. `working` is the memory that steps were measured to need."""
        self._config = config
        self._workspace = _WORKSPACE + working
        self._context = config.context_for(spec.context)
        total, available, shards = memory or Memory(*memory_limit())
        part = Shard(spec, 0, config.tensor_parallel_size).spec
        weights = shards * part.weight_bytes(config.quantization or dtype)
        self._target = Footprint(weights, shards * part.page_bytes(dtype))
        self._bytes = min(int(total * config.gpu_memory_utilization), available)
        if shortfall := self.shortfall(Footprint()):
            raise ModelError(
                f"{config.model} does not fit: it {shortfall}. Quantize it (quantization 'int8' or 'int4'), "
                "lower max_model_len, raise gpu_memory_utilization, or choose a smaller model."
            )

    def shortfall(self, drafter: Footprint) -> str | None:
        """Why the target and this drafter cannot both be loaded, if they cannot."""
        config, both = self._config, self._target + drafter
        least = _USUAL_CONTEXT if drafter.weights and config.speculation.model == "auto" else _LEAST_CONTEXT
        pages = config.num_gpu_blocks_override or pages_for(config.max_model_len or min(self._context, least))
        needed = both.weights + pages * both.page + self._workspace
        if needed <= self._bytes:
            return None
        return (
            f"needs {_gigabytes(needed)} ({_gigabytes(both.weights)} of weights, and a cache of "
            f"{pages * PAGE_SLOTS:,} tokens), but only {_gigabytes(self._bytes)} of memory may be used"
        )

    def cache(self, drafter: Footprint) -> tuple[int, int]:
        """How many pages each cache gets, and the longest sequence that they can hold."""
        config, both = self._config, self._target + drafter
        useful = config.max_num_seqs * pages_for(self._context + MAX_GUESSES)
        pages = config.num_gpu_blocks_override or min(
            (self._bytes - both.weights - self._workspace) // both.page, useful
        )
        if pages * PAGE_SLOTS >= self._context:
            return pages, self._context
        if config.max_model_len is not None:
            raise InputError(
                f"max_model_len is {self._context:,}, but num_gpu_blocks_override gives a cache of only "
                f"{pages * PAGE_SLOTS:,} tokens."
            )
        logger.info("The cache holds %s tokens, so that is the longest a text can be.", f"{pages * PAGE_SLOTS:,}")
        return pages, pages * PAGE_SLOTS


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB"
