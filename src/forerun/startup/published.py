"""Checks and loads a drafter that was published for the target, or that its own checkpoint holds."""

from dataclasses import dataclass

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.readers import open_tensors
from forerun.config import EngineConfig
from forerun.config.model_fields import Fields
from forerun.drafters.published import KINDS, Published, kind_of
from forerun.drafters.published.network import Design, Network
from forerun.drafters.published.target import Target
from forerun.drafters.published.text import QUEUED_ROWS
from forerun.drafters.ranking import Ranking
from forerun.errors import InputError, ModelError
from forerun.ops import Ops
from forerun.ops.types import Storage
from forerun.runtime.footprint import Footprint
from forerun.runtime.runner import Runner
from forerun.runtime.spec import Storages
from forerun.speculation.drafter import Drafter
from forerun.startup.budget import Budget
from forerun.startup.check_model import branches_of
from forerun.startup.selfcheck import check_drafter

_FLOAT_BYTES = 4
_COPIES = 3  # of a step's hidden states: the pass's, the queue's, and the one that is made into features


@dataclass(frozen=True)
class PublishedDraft:
    """One that is known to be whole, to match this target's sizes and to fit."""

    design: Design
    storage: Storage
    cache_dtype: Storage
    footprint: Footprint

    def check(self, ops: Ops) -> None:
        check_drafter(ops, branches_of(*self.design.programs.values()), self.cache_dtype, self.storage)

    def load(self, config: EngineConfig, target: Runner, width: int, max_model_len: int) -> Drafter:
        settings, kind = config.speculation, self.design.kind
        ranking = Ranking(target.model.ops, width, rejection=settings.verification == "rejection")
        network = Network(self.design, target, self.cache_dtype)
        longest = settings.max_model_len or max_model_len
        return kind.drafter(kind, network, ranking, longest, config.enable_prefix_caching)


def named_kind(source: Checkpoint, target: Target, method: str | None) -> type[Published] | None:
    """What a checkpoint that was named as the drafter is, or None for a draft model. It must agree with `method`."""
    if method == "mtp" and source.name == target.checkpoint.name:
        return built_in_kind(target, method)
    kind = kind_of(source.name, _fields(source))
    if method and (not kind or method not in kind.methods):
        found = f"holds the {kind.title} of the method {kind.methods[0]!r}" if kind else "is no drafter of that kind"
        raise InputError(f"The method is {method!r}, but {source.name} {found}. Leave the method out.")
    return kind


def built_in_kind(target: Target, method: str | None) -> type[Published] | None:
    """With a `method`, there must be one."""
    kind = next((kind for kind in KINDS if kind.is_built_into(target)), None)
    if method and not kind:
        raise ModelError(
            f"The method is {method!r}, but {target.checkpoint.name} holds no multi-token module that Forerun can run. "
            "It runs Qwen3.5's, which many fine-tunes and GGUF files leave out. Name a drafter, or drop the method."
        )
    return kind


def open_published(
    kind: type[Published], source: Checkpoint, config: EngineConfig, target: Target, budget: Budget
) -> PublishedDraft:
    settings, name, split = config.speculation, source.name, config.tensor_parallel_size > 1
    if reason := settings.needs_draft_model:
        raise InputError(f"{reason} is for a draft model, but the {kind.title} in {name} runs beside its target.")
    published = kind(name, _fields(source), target)
    published.check_split(config.tensor_parallel_size)
    dtype, targets = config.dtype_for(published.dtype), config.dtype_for(target.spec.dtype)
    storages: dict[str, Storage] = {"none": dtype, "int4": "int4"}
    storage = storages.get(settings.quantization, "int8")
    tensors = open_tensors(source, getattr(torch, dtype))
    own = Storages.of(dtype, storage)
    design = Design(published, tensors, own, Storages.of(targets, config.quantization), published.guest(source, own))
    if source.name != target.checkpoint.name:
        tensors.check_all_used(kind.unused)

    queues = (config.max_num_seqs * QUEUED_ROWS + _COPIES * config.max_num_batched_tokens) * published.tapped_width
    working = _FLOAT_BYTES * (queues + published.working_floats(config.max_num_seqs))
    border = _FLOAT_BYTES * design.programs["features"].output.width if design.caches and kind.drafter.shifted else 0
    footprint = Footprint(design.weight_bytes(split) + working, design.page_bytes(targets) + border)
    if shortfall := budget.shortfall(footprint):
        raise ModelError(
            f"There is no room for the {kind.title} in {name}: with it the engine {shortfall}. "
            "Lookup (speculative_model '[ngram]') needs none."
        )
    return PublishedDraft(design, storage, targets, footprint)


def _fields(checkpoint: Checkpoint) -> Fields:
    return Fields(checkpoint.config, checkpoint.config_origin)
