"""Builds a worker from the settings. Whatever can be refused is refused before the target's weights are read."""

import logging

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.errors import InputError, ModelError
from forerun.ops import create_ops
from forerun.ops.torch_threads import restoring_torch_threads
from forerun.ops.types import Storage
from forerun.runtime.footprint import Footprint
from forerun.runtime.spec import ModelSpec, read_spec
from forerun.sampling.grammar import GrammarCompiler
from forerun.speculation.drafter import Drafter
from forerun.startup.budget import Budget, draft_sizes, own_sizes
from forerun.startup.drafting import (
    DraftModel,
    choose_drafter,
    choose_head_beside,
    create_policy,
    load_head_drafter,
    load_published_drafter,
)
from forerun.startup.heads import DraftHead, make_room_to_learn
from forerun.startup.loader import ModelLoader
from forerun.startup.profiling import working_memory
from forerun.startup.published import PublishedDraft
from forerun.startup.sample_text import use_sample_text
from forerun.startup.selfcheck import checked
from forerun.step import MAX_GUESSES, WorkerInfo
from forerun.text.tokenizer import Tokenizer
from forerun.worker.worker import Worker

logger = logging.getLogger(__name__)


@restoring_torch_threads()
def load_worker(
    config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer, loader: ModelLoader | None = None
) -> Worker:
    spec = read_spec(checkpoint)
    dtype = config.dtype_for(spec.dtype)
    if loader is None:
        loader = ModelLoader(config, checked(create_ops(config.backend, config.device, config.threads), config, spec))
    working = working_memory(loader.ops, config, spec, dtype, loader.scored_rows())
    on_gpu = loader.ops.platform.queues_work
    _report_formats(config, checkpoint, spec, dtype)
    budget = Budget(config, spec.on_backend(loader.ops.packed_bytes), dtype, loader.memory(), working)
    draft = choose_drafter(config, checkpoint, spec, budget, on_gpu)
    if config.speculation.asynchronous and not draft:
        raise InputError("speculative_async needs a draft model, and there is none. Name one in speculative_model.")
    learning_bytes = 0
    if config.learns:
        assert draft is None or isinstance(draft, DraftHead)
        draft, learning_bytes = make_room_to_learn(config, spec, budget, draft)
    head = None
    if isinstance(draft, DraftModel):
        head = choose_head_beside(draft, config, checkpoint, spec, budget, on_gpu)
    footprint = draft.footprint if draft else Footprint()
    head_bytes = head.footprint.weights if head else 0
    sizes, max_model_len = budget.cache(footprint + Footprint(head_bytes + learning_bytes))

    if isinstance(draft, PublishedDraft | DraftHead):
        loader.taps = draft.design.kind.taps if isinstance(draft, PublishedDraft) else draft.head.spec.taps
    runner = loader.load(checkpoint, dtype, config.quantization, own_sizes(sizes, spec))
    use_sample_text(runner, tokenizer)
    model, ops = runner.model, loader.ops
    drafter: Drafter | None = None
    try:
        if draft:
            draft.check(ops)
        if isinstance(draft, DraftModel):
            drafter = loader.load_drafter(
                draft, tokenizer, spec.vocab_size, draft_sizes(sizes, draft.spec), max_model_len
            )
        elif isinstance(draft, PublishedDraft):
            drafter = load_published_drafter(draft, config, runner, max_model_len)
        elif draft:
            drafter = load_head_drafter(draft, config, runner, max_model_len)
    except ModelError as error:
        if config.speculation.model != "auto" or config.speculation.asynchronous or config.speculation.method:
            raise
        logger.warning(
            "Going on without the %s: %s",
            "draft model" if isinstance(draft, DraftModel) else "head" if isinstance(draft, DraftHead) else "drafter",
            error,
        )
        drafter, footprint = None, Footprint()
    beside = load_head_drafter(head, config, runner, max_model_len) if head else None
    policy = create_policy(config, runner, drafter, beside)
    info = WorkerInfo(
        cache=runner.cache.sizes,
        max_model_len=max_model_len,
        drafters=tuple(drafter.name for drafter in policy.drafters) if policy else (),
        backend=ops.name,
        fast_prefill=ops.fast_prefill,
        weight_bytes=model.nbytes,
        draft_weight_bytes=footprint.weights + head_bytes,
        pass_bytes=model.pass_bytes,
        pass_flops=spec.pass_flops,
        attention_flops=spec.attention_flops,
        learning_bytes=learning_bytes,
        short_context=spec.short_context,
        cache_bytes=budget.cache_bytes(sizes, footprint),
    )
    max_depth = min(config.speculation.num_speculative_tokens or MAX_GUESSES, MAX_GUESSES)
    return Worker(runner, policy, max_depth, GrammarCompiler(tokenizer, spec.vocab_size), info)


def _report_formats(config: EngineConfig, checkpoint: Checkpoint, spec: ModelSpec, dtype: Storage) -> None:
    """Says what becomes of weights that are quantized already, unless they simply stay as they are."""
    if (storage := config.quantization) and spec.formats:
        logger.info(
            "%s is quantized already. Only its matrices with more bits than %s are rounded: %.2f GB become %.2f.",
            *(checkpoint.name, storage, spec.weight_bytes(dtype) / 1e9, spec.weight_bytes(storage) / 1e9),
        )
