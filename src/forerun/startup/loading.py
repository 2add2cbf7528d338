"""Builds a worker from the settings. Whatever can be refused is refused before the target's weights are read."""

import logging

from forerun.checkpoints.cache.prefixes import PrefixFolder
from forerun.checkpoints.cache.weights import weights_key
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.config.room import ALONE, Room
from forerun.drafters.head.spec import HeadDrafterSpec
from forerun.drafters.spec import DrafterSpec, Host, Setup
from forerun.errors import ModelError
from forerun.ops import create_ops
from forerun.ops.torch_threads import restoring_torch_threads
from forerun.ops.types import Storage
from forerun.runtime.disk_cache import DiskCache
from forerun.runtime.footprint import Footprint
from forerun.runtime.sample_text import use_sample_text
from forerun.runtime.spec import ModelSpec, read_spec
from forerun.sampling.grammar import GrammarCompiler
from forerun.speculation.drafter import Drafter
from forerun.startup.budget import Budget, own_sizes
from forerun.startup.check_model import branches_of
from forerun.startup.drafting import choose_drafters, create_policy, footprint_of, going_on_without
from forerun.startup.loader import ModelLoader
from forerun.startup.profiling import working_memory
from forerun.startup.selfcheck import check_drafter, checked
from forerun.step import MAX_GUESSES, WorkerInfo
from forerun.text.tokenizer import Tokenizer
from forerun.worker.worker import Worker

logger = logging.getLogger(__name__)


@restoring_torch_threads()
def load_worker(
    config: EngineConfig,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    loader: ModelLoader | None = None,
    room: Room = ALONE,
) -> Worker:
    spec = read_spec(checkpoint)
    dtype = config.dtype_for(spec.dtype)
    prefixes = PrefixFolder(config.prefix_cache_dir, config.prefix_cache_bytes) if config.prefix_cache_dir else None
    if loader is None:
        loader = ModelLoader(config, checked(create_ops(config.backend, config.device, config.threads), config, spec))
    working = working_memory(loader.ops, config, spec, dtype, loader.scored_rows())
    _report_formats(config, checkpoint, spec, dtype)
    budget = Budget(config, spec.on_backend(loader.ops.packed_bytes), dtype, loader.memory(), working, room)
    setup = Setup(config, checkpoint, spec, loader.ops)
    specs = choose_drafters(setup, budget)
    specs, learning_bytes = _make_room_to_learn(specs, setup, budget) if config.learns else (specs, 0)
    beside = footprint_of(specs) + Footprint(learning_bytes)
    sizes, max_model_len = budget.cache(beside)
    if room.shared:
        checkpoint.fetch_weights()  # No model leaves for one that has yet to be downloaded.
    room.reserve(budget.total(sizes, beside))

    loader.taps = tuple(sorted({tap for each in specs for tap in each.taps}))
    before = prefixes and weights_key(checkpoint)  # and after, since a file may be replaced while it loads
    runner = loader.load(checkpoint, dtype, config.quantization, own_sizes(sizes, spec))
    disk = None
    if prefixes:
        disk = DiskCache(prefixes, runner, (before, weights_key(checkpoint), dtype, config.quantization))
    use_sample_text(runner, tokenizer)
    host = Host(runner, tokenizer, sizes, loader.load_draft_model, disk)
    drafters = _load_drafters(specs, loader, host)
    policy = create_policy(config, runner, list(drafters.values()))
    model, ops, footprint = runner.model, loader.ops, footprint_of(list(drafters))
    info = WorkerInfo(
        cache=runner.cache.sizes,
        max_model_len=max_model_len,
        drafters=tuple(drafter.name for drafter in policy.drafters) if policy else (),
        backend=ops.name,
        fast_prefill=ops.fast_prefill,
        weight_bytes=model.nbytes,
        draft_weight_bytes=footprint.weights,
        pass_bytes=model.pass_bytes,
        pass_flops=spec.pass_flops,
        attention_flops=spec.attention_flops,
        learning_bytes=learning_bytes,
        short_context=spec.short_context,
        cache_bytes=budget.cache_bytes(sizes, footprint),
    )
    max_depth = min(config.speculation.num_speculative_tokens or MAX_GUESSES, MAX_GUESSES)
    return Worker(runner, policy, max_depth, GrammarCompiler(tokenizer, spec.vocab_size), info, disk)


def _make_room_to_learn(specs: list[DrafterSpec], setup: Setup, budget: Budget) -> tuple[list[DrafterSpec], int]:
    """The drafters, with a blank head if there is none yet, and the bytes that learning may use."""
    with_head = specs
    if not any(isinstance(each, HeadDrafterSpec) for each in specs):
        with_head = [HeadDrafterSpec(setup), *specs]
    wanted = setup.config.learning_bytes
    if shortfall := budget.shortfall(footprint_of(with_head) + Footprint(wanted)):
        logger.warning("There is no room to learn: with it the engine %s. Lower learn_memory_gb.", shortfall)
        return specs, 0
    return with_head, wanted


def _load_drafters(specs: list[DrafterSpec], loader: ModelLoader, host: Host) -> dict[DrafterSpec, Drafter]:
    drafters = {}
    for spec in specs:
        try:
            if spec.programs:
                check_drafter(loader.ops, branches_of(*spec.programs), spec.dtype, spec.storage, spec.formats)
            drafters[spec] = loader.load_drafter(spec, host)
        except ModelError as error:
            logger.warning(going_on_without(spec.title, error, loader.config.speculation))
    return drafters


def _report_formats(config: EngineConfig, checkpoint: Checkpoint, spec: ModelSpec, dtype: Storage) -> None:
    """Says what becomes of weights that are quantized already, unless they simply stay as they are."""
    if (storage := config.quantization) and spec.formats:
        logger.info(
            "%s is quantized already. Only its matrices with more bits than %s are rounded: %.2f GB become %.2f.",
            *(checkpoint.name, storage, spec.weight_bytes(dtype) / 1e9, spec.weight_bytes(storage) / 1e9),
        )
