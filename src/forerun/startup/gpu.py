"""What loading a worker does differently on a GPU."""

import logging
from collections.abc import Collection

import torch

from forerun.config import EngineConfig
from forerun.errors import InputError, ModelError
from forerun.ops import Ops
from forerun.ops.blocks import BlockFormat
from forerun.ops.devices import find_device, why_no_gpu
from forerun.ops.reference import ReferenceOps
from forerun.ops.types import Draw, Storage
from forerun.runtime.cache import Cache
from forerun.runtime.gpu_runner import GraphRunner
from forerun.runtime.graphs import BUCKETS, PADDING_PAGES, GraphRecorder, Recorder, padding
from forerun.runtime.loader import stand_in
from forerun.runtime.model import Model
from forerun.runtime.runner import Runner
from forerun.runtime.spec import ModelSpec, Storages
from forerun.startup.check_model import Branches, branches_of
from forerun.startup.selfcheck import GRAPHS, self_check
from forerun.step import MAX_GUESSES, SCORED_PROMPT_ROWS, CacheSizes, pages_for
from forerun.worker.worker import most_guesses

logger = logging.getLogger(__name__)


def with_card_defaults(config: EngineConfig) -> EngineConfig:
    if config.device == "cpu" or config.backend in ("cpu", "reference") or why_no_gpu():
        return config
    card = torch.cuda.get_device_properties(find_device(config.device))
    return config.for_card(card.name, card.total_memory)


def recorder(ops: Ops, enforce_eager: bool) -> Recorder | None:
    """None where there are no graphs. The reference reads values back to the host, which a capture does not allow."""
    return GraphRecorder(ops.device) if _has_graphs(ops, enforce_eager) else None


def checked(ops: Ops, config: EngineConfig, spec: ModelSpec) -> Ops:
    """The CUDA back end if this model's operations pass the self-check in its formats, and else the reference."""
    if ops.name == "cuda" and config.kv_cache_dtype != "auto":
        raise InputError("The CUDA back end has no int8 cache. Leave out kv_cache_dtype, or choose the device cpu.")
    if ops.name != "cuda" or not on_gpu(ops):
        return ops
    dtype = config.dtype_for(spec.dtype)
    body = spec.part(0, config.tensor_parallel_size).body
    record, storage = recorder(ops, config.enforce_eager), config.quantization or dtype
    findings = self_check(ops, record, dtype, storage, branches_of(body, spec.head), spec.formats)
    faults = {check: f"{check} ({fault})" for check, fault in findings if fault}
    if list(faults) == [GRAPHS]:
        message = "The self-check failed on %s for %s. Passes run without graphs: more slowly, with the same text."
        logger.warning(message, ops.device, faults[GRAPHS])
        ops.can_capture = False
    elif faults:
        logger.warning(
            "The CUDA back end failed its self-check on %s: %s. Forerun runs on plain PyTorch there instead: much "
            "slower, and a seed's text may vary with speculation and batching. Please report this, with the output "
            "of `forerun doctor`.",
            ops.device,
            "; ".join(faults.values()),
        )
        return ReferenceOps(ops.device)
    return ops


def check_drafter(
    ops: Ops, branches: Branches, dtype: Storage, storage: Storage, formats: Collection[BlockFormat] = ()
) -> None:
    """Raises ModelError unless a drafter's operations pass the self-check in its own formats."""
    if ops.name != "cuda" or not on_gpu(ops):
        return
    findings = self_check(ops, None, dtype, storage, branches, formats)
    if faults := [f"{check} ({fault})" for check, fault in findings if fault]:
        raise ModelError(
            f"In {storage}, the drafter failed the self-check on {ops.device}: {'; '.join(faults)}. "
            "Try another speculative_model_quantization, and please report this."
        )


def on_gpu(ops: Ops) -> bool:
    return ops.device.type == "cuda"


def create_runner(
    model: Model, config: EngineConfig, sizes: CacheSizes, dtype: Storage, taps: tuple[int, ...] = ()
) -> Runner:
    ops, dtype = model.ops, config.cache_dtype_for(dtype)
    if not on_gpu(ops):
        return Runner(model, Cache(ops, model.spec, sizes, dtype))
    torch.cuda.empty_cache()  # of what packing the weights left behind
    cache = Cache(ops, model.spec, sizes, dtype, PADDING_PAGES)
    return GraphRunner(model, cache, recorder(ops, config.enforce_eager), *graph_sizes(config, model.spec, sizes), taps)


def graph_sizes(config: EngineConfig, spec: ModelSpec, sizes: CacheSizes) -> tuple[int, list[int]]:
    """The most pages of a sequence in a graph, and the buckets that steps can reach."""
    return min(_most_pages(config, spec), sizes.pages), [rows for rows in BUCKETS if rows < 2 * _most_rows(config)]


def scored_rows(config: EngineConfig) -> int:
    """Most rows of a step that get logits: each sequence's last, the guesses, and a piece of a prompt to be scored."""
    return min(config.max_num_seqs + SCORED_PROMPT_ROWS, config.max_num_batched_tokens) + _most_guesses(config)


def working_memory(ops: Ops, config: EngineConfig, spec: ModelSpec, dtype: Storage, scored: int) -> int:
    """Bytes that steps take beside the weights and the caches, found by running the largest on a stand-in.

    `scored` of its rows get logits. A drafter is taken to need no more than its target.
    """
    if not on_gpu(ops):
        return 0
    try:
        return _profile(ops, config, spec, dtype, scored)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"{ops.device} has too little free memory for even one layer of {config.model} at work. "
            "Stop other programs that use it, lower max_num_batched_tokens or max_num_seqs, or choose the device cpu."
        ) from error


def _profile(ops: Ops, config: EngineConfig, spec: ModelSpec, dtype: Storage, scored: int) -> int:
    sizes = CacheSizes(0, spec.window)
    model = stand_in(spec, ops, Storages.of(dtype, config.quantization), ops.device)
    runner = Runner(model, Cache(ops, spec, sizes, config.cache_dtype_for(dtype), padding=1))
    pages = [0] * _most_pages(config, spec)  # attention's buffers grow with the page table

    def peak(rows: int, sampled: int) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(ops.device)
        before = torch.cuda.memory_reserved(ops.device)
        logits = runner.run([padding(sizes, rows)._replace(pages=pages)], range(sampled)).logits
        if sampled:  # with the copy that is made for log-probabilities
            ops.choose(logits.clone(), [Draw()] * sampled)
        return torch.cuda.max_memory_reserved(ops.device) - before

    # Timing puts one recurrent state aside, and the cache's scratch has a slot of its own.
    needed = peak(_most_rows(config), scored) + 2 * spec.state_bytes + spec.record_bytes
    if _has_graphs(ops, config.enforce_eager):
        # A runner's graphs keep their memory to themselves, and so do their static buffers.
        rows = min(2 * _most_rows(config), BUCKETS[-1])
        graphs = peak(rows, sampled=0) + rows * (4 * spec.hidden_size + 8 * len(pages))
        needed += graphs if config.speculation.model in (None, "[ngram]") else 2 * graphs
    return needed


def _has_graphs(ops: Ops, enforce_eager: bool) -> bool:
    return ops.can_capture and not enforce_eager


def _most_rows(config: EngineConfig) -> int:
    return config.max_num_batched_tokens + _most_guesses(config)


def _most_guesses(config: EngineConfig) -> int:
    return 0 if config.speculation.model is None else most_guesses(config.max_num_seqs)


def _most_pages(config: EngineConfig, spec: ModelSpec) -> int:
    return pages_for(min(config.max_model_len or spec.context, spec.context) + MAX_GUESSES)
