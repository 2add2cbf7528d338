"""Divides memory among weights and caches, before any is used."""

import logging
import sys
from bisect import bisect_right

from forerun.config import EngineConfig
from forerun.config.room import ALONE, Room
from forerun.errors import InputError, ModelError
from forerun.ops.platform import HostPlatform, Memory
from forerun.ops.types import Storage
from forerun.paging.layout import PAGE_SLOTS, CacheSizes, pages_for
from forerun.runtime.footprint import Footprint
from forerun.runtime.spec import ModelSpec
from forerun.step import MAX_GUESSES

logger = logging.getLogger(__name__)

_WORKSPACE = 256 << 20  # for the activations of a pass, and the tensor being loaded
_LEAST_CONTEXT = 256  # a cache smaller than this is of no use
_USUAL_CONTEXT = 8192  # a drafter that nobody asked for must leave room for a text this long
_BATCHING_SHARE = 1 / 3  # of the memory for caches, the most that the states and windows of further texts take first
_SHARED_TEXTS = 4  # among several models, the texts whose recurrent states a cache asks for
_SAVED_STATES = 4  # for each running sequence: two of its prompt, its answer's, and the one that it is about to save


class Budget:
    def __init__(
        self,
        config: EngineConfig,
        spec: ModelSpec,
        dtype: Storage,
        memory: Memory | None = None,
        working: int = 0,
        room: Room = ALONE,
    ) -> None:
        """Refuses a target that does not fit. `working` is the memory that steps were measured to need."""
        self.backend = spec.packed_bytes
        self._config = config
        self._workspace = _WORKSPACE + working
        self._context = config.context_for(spec.context)
        self._window = spec.window
        total, available, ranks, self._is_shared = memory or HostPlatform().memory()
        part = spec.part(0, config.tensor_parallel_size)
        self._target = Footprint.of(part, config.cache_dtype_for(dtype), config.quantization or dtype) * ranks
        self._bytes = min(int(total * config.memory_share), available if room.limit is None else room.limit)
        self._has_neighbours = room.shared
        if shortfall := self.shortfall(Footprint()):
            setting = "gpu_memory_utilization" if room.limit is None else "the server's --memory-gb"
            raise ModelError(
                f"{config.model} does not fit: it {shortfall}. Quantize it (quantization 'int8' or 'int4'), "
                f"lower max_model_len, raise {setting}, or choose a smaller model."
            )

    def shortfall(self, drafter: Footprint) -> str | None:
        """Why the target and this drafter cannot both be loaded, if they cannot."""
        both, pages = self._target + drafter, self._least_pages(drafter)
        needed = both.weights + both.cache_bytes(self._for_one_text(pages, 1)) + self._workspace
        if needed <= self._bytes:
            return None
        return (
            f"needs {_gigabytes(needed)} ({_gigabytes(both.weights)} of weights, and a cache of "
            f"{pages * PAGE_SLOTS:,} tokens), but only {_gigabytes(self._bytes)} of memory may be used"
        )

    def cache(self, drafter: Footprint) -> tuple[CacheSizes, int]:
        """The pools that the caches get (see `own_sizes`), and the longest sequence that they can hold."""
        config, both = self._config, self._target + drafter
        usable = self._bytes - both.weights - self._workspace
        state_bytes = both.cache_bytes(self._for_one_text(0, 1))
        spare = usable - both.cache_bytes(self._for_one_text(self._least_pages(drafter), 0))
        longest, override = pages_for(self._context + MAX_GUESSES), config.num_gpu_blocks_override
        wanted = usable
        if config.gpu_memory_utilization is None and not override:
            if self._has_neighbours:  # One text's. Beyond the usual length, it leaves them half of what there is.
                usual = pages_for((config.max_model_len or min(self._context, _USUAL_CONTEXT)) + MAX_GUESSES)
                longest = max(usual, self._pages_within(usable // 2, longest, both, 1, 1))
                wanted = both.cache_bytes(self._for_one_text(longest, min(config.max_num_seqs, _SHARED_TEXTS)))
            elif self._is_shared:  # RAM is shared with other programs, so it is one whole text's or else the weights'.
                wanted = max(both.cache_bytes(self._for_one_text(longest, 1)), self._target.weights)
        share = min(spare, int(min(usable, wanted) * _BATCHING_SHARE))
        states = min(max(share // state_bytes, 1), config.max_num_seqs) if state_bytes else 0
        window_bytes = both.cache_bytes(self._for_one_text(sys.maxsize, 0)._replace(pages=0))
        windows = (
            min(max((share - states * state_bytes) // window_bytes, 1), config.max_num_seqs) if window_bytes else 1
        )
        usable = min(usable, max(wanted, both.cache_bytes(self._for_one_text(longest, states, windows))))

        # First one text gets as long as it can, and then both pools of pages grow alike.
        fitting = self._pages_within(usable, longest, both, states, windows)
        sizes = self._for_one_text(override or fitting, states, windows)
        more = max(usable - both.cache_bytes(sizes), 0) // ((0 if override else both.page) + both.window_page or 1)
        useful = config.max_num_seqs * longest
        pages = override or (min(sizes.pages + more, useful) if both.page else useful)
        if sizes.pages < longest and not override:
            pages, more = sizes.pages, 0
        sizes = sizes._replace(pages=pages, window_pages=min(sizes.window_pages + more, pages) if self._window else 0)

        if pages * PAGE_SLOTS >= self._context:
            return sizes, self._context
        if config.max_model_len is not None:
            raise InputError(
                f"max_model_len is {self._context:,}, but num_gpu_blocks_override gives a cache of only "
                f"{pages * PAGE_SLOTS:,} tokens."
            )
        logger.info("The cache holds %s tokens, so that is the longest a text can be.", f"{pages * PAGE_SLOTS:,}")
        return sizes, pages * PAGE_SLOTS

    def cache_bytes(self, sizes: CacheSizes, drafter: Footprint) -> int:
        """What the target's cache and the drafter's take once they are full."""
        return (self._target + drafter).cache_bytes(sizes)

    def total(self, sizes: CacheSizes, drafter: Footprint) -> int:
        """The most that the engine takes."""
        return (self._target + drafter).weights + self.cache_bytes(sizes, drafter) + self._workspace

    def _pages_within(self, size: int, most: int, both: Footprint, states: int, windows: int) -> int:
        """The pages of the longest text whose caches take no more than `size` bytes."""
        counts = range(most + 1)
        return bisect_right(counts, size, key=lambda n: both.cache_bytes(self._for_one_text(n, states, windows))) - 1

    def _least_pages(self, drafter: Footprint) -> int:
        config = self._config
        least = _USUAL_CONTEXT if drafter.weights and config.speculation.model == "auto" else _LEAST_CONTEXT
        return config.num_gpu_blocks_override or pages_for(config.max_model_len or min(self._context, least))

    def _for_one_text(self, pages: int, states: int, windows: int = 1) -> CacheSizes:
        """With slots for the states of `states` running texts, and pages for the windows of `windows`."""
        config, window = self._config, self._window
        at_once = pages_for(window + config.max_num_batched_tokens + MAX_GUESSES) + 1 if window else 0
        saved = _SAVED_STATES * states if config.enable_prefix_caching else 0
        return CacheSizes(pages, window, min(pages, windows * at_once), states, saved)


def own_sizes(sizes: CacheSizes, spec: ModelSpec) -> CacheSizes:
    """The target's part of what `Budget.cache` gives, whose slots for state may be for the draft model alone."""
    return sizes if spec.state_bytes else sizes._replace(states=0, saved_states=0)


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB"
