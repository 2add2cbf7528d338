"""How large a step can get, and the memory that the largest takes."""

from functools import partial

import torch

from forerun.config import EngineConfig
from forerun.errors import ModelError
from forerun.ops import Ops
from forerun.ops.types import RowSamplingParams, Storage
from forerun.paging.layout import CacheSizes, pages_for
from forerun.runtime.cache import KVCache
from forerun.runtime.loader import blank_stand_in
from forerun.runtime.runner import Runner, filler
from forerun.runtime.spec import ModelSpec, Storages
from forerun.step import MAX_GUESSES, SCORED_PROMPT_ROWS
from forerun.worker.worker import most_guesses

_RESULTS_KEPT = 3  # hidden states for each row of each bucket. With a drafter it is doubled, which covers its taps.


def graph_limits(ops: Ops, config: EngineConfig, spec: ModelSpec, sizes: CacheSizes) -> tuple[int, int] | None:
    """The arguments of `Ops.new_graphs`, or None if passes run eagerly."""
    if config.enforce_eager or not ops.can_capture:
        return None
    return _most_rows(config), min(_most_pages(config, spec), sizes.pages)


def scored_rows(config: EngineConfig) -> int:
    """Most rows of a step that get logits: each sequence's last, the guesses, and a piece of a prompt to be scored."""
    return min(config.max_num_seqs + SCORED_PROMPT_ROWS, config.max_num_batched_tokens) + _most_guesses(config)


def working_memory(ops: Ops, config: EngineConfig, spec: ModelSpec, dtype: Storage, scored: int) -> int:
    """Bytes that steps take beside the weights and the caches, found by running the largest on a stand-in.

    `scored` of its rows get logits. A drafter is taken to need no more than its target.
    """
    if ops.platform.peak_memory() is None:
        return 0
    try:
        return _profile(ops, config, spec, dtype, scored)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"{ops.device} has too little free memory for even one layer of {config.model} at work. "
            "Stop other programs that use it, lower max_num_batched_tokens or max_num_seqs, or choose the device cpu."
        ) from error


def _profile(ops: Ops, config: EngineConfig, spec: ModelSpec, dtype: Storage, scored: int) -> int:
    eager = ops.with_graphs(None)
    model = blank_stand_in(spec, eager, Storages.of(dtype, config.quantization))
    runner = Runner(model, KVCache(eager, spec, CacheSizes(1, spec.window, 1), config.cache_dtype_for(dtype)))
    pages = [0] * _most_pages(config, spec)  # attention's buffers grow with the page table

    def step(rows: int, sampled: int) -> None:
        logits = runner.run([filler(pages, rows)], range(sampled)).logits
        if sampled:  # with the copy that is made for log-probabilities
            ops.sample(logits.clone(), [RowSamplingParams()] * sampled)

    taken = ops.platform.memory_taken_by
    needed = taken(partial(step, _most_rows(config), scored)) + spec.state_bytes + spec.record_bytes  # with the scratch
    if graphs := None if config.enforce_eager else ops.new_graphs(_most_rows(config), 1):
        # Graphs keep their working memory to themselves, as well as their page tables and each one's results.
        rows = graphs.buckets[-1]
        kept = 2 * 8 * rows * len(pages) + _RESULTS_KEPT * 4 * sum(graphs.buckets) * spec.tap_width
        own = taken(partial(step, rows, 0)) + kept
        needed += own if config.speculation.model in (None, "[ngram]") else 2 * own
    return needed


def _most_rows(config: EngineConfig) -> int:
    return config.max_num_batched_tokens + _most_guesses(config)


def _most_guesses(config: EngineConfig) -> int:
    return 0 if config.speculation.model is None else most_guesses(config.max_num_seqs)


def _most_pages(config: EngineConfig, spec: ModelSpec) -> int:
    return pages_for(min(config.max_model_len or spec.context, spec.context) + MAX_GUESSES)
