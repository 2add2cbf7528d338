"""Checks and loads a head for self-drafting."""

import logging
from dataclasses import dataclass

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.drafters.head.drafter import HeadDrafter
from forerun.drafters.head.folder import VOCABULARY, Head, read_head
from forerun.drafters.head.model import HeadModel, head_bytes, head_spec
from forerun.drafters.ranking import Ranking
from forerun.errors import InputError, ModelError
from forerun.ops import Ops
from forerun.ops.types import Storage
from forerun.runtime.footprint import Footprint
from forerun.runtime.runner import Runner
from forerun.runtime.spec import ModelSpec
from forerun.startup.budget import Budget
from forerun.startup.check_model import Mlp
from forerun.startup.selfcheck import check_drafter

logger = logging.getLogger(__name__)

_RIVALS = 48  # a head spreads its bets wider than a draft model does


@dataclass(frozen=True)
class DraftHead:
    """A head that is known to be whole, to be this target's and to fit."""

    head: Head
    storage: Storage
    trained: bool = True
    """Else it holds the place of the first head that is learnt."""

    @property
    def footprint(self) -> Footprint:
        return Footprint(head_bytes(self.head.spec, self.storage))

    def check(self, ops: Ops) -> None:
        check_drafter(ops, {"matrix products": [Mlp("swiglu")]}, "float16", self.storage)

    def load(self, config: EngineConfig, target: Runner, width: int, max_model_len: int) -> HeadDrafter:
        settings = config.speculation
        ranking = Ranking(target.model.ops, width, settings.verification == "rejection", _RIVALS)
        model = HeadModel(self.head, target.model, self.storage)
        return HeadDrafter(model, target, ranking, settings.max_model_len or max_model_len, self.trained)


def open_head(
    source: Checkpoint, config: EngineConfig, target: Checkpoint, spec: ModelSpec, budget: Budget
) -> DraftHead:
    settings = config.speculation
    if reason := settings.needs_draft_model:
        raise InputError(f"{reason} is for a draft model, but {source.name} is a head, which runs beside its target.")
    draft = DraftHead(read_head(source, target, spec), head_storage(config))
    if settings.exit_layer not in (None, draft.head.spec.exit_layer):
        raise InputError(
            f"exit_layer is {settings.exit_layer}, but the head {source.name} was trained with "
            f"{draft.head.spec.exit_layer}. Drop it, or run `forerun train --exit-layer {settings.exit_layer}`."
        )
    if shortfall := budget.shortfall(draft.footprint):
        raise ModelError(
            f"There is no room for the head {source.name}: with it the engine {shortfall}. "
            "Lookup (speculative_model '[ngram]') needs none."
        )
    return draft


def head_storage(config: EngineConfig) -> Storage:
    storages: dict[str, Storage] = {"none": "float16", "int4": "int4"}
    return storages.get(config.speculation.quantization, "int8")


def make_room_to_learn(
    config: EngineConfig, target: ModelSpec, budget: Budget, cached: DraftHead | None
) -> tuple[DraftHead | None, int]:
    """A head to begin with, and the bytes that learning may use. Without room for them, it warns and gives none."""
    draft, wanted = cached or _blank_head(config, target), config.learning_bytes
    if shortfall := budget.shortfall(draft.footprint + Footprint(wanted)):
        logger.warning("There is no room to learn: with it the engine %s. Lower learn_memory_gb.", shortfall)
        return cached, 0
    return draft, wanted


def _blank_head(config: EngineConfig, target: ModelSpec) -> DraftHead:
    spec = head_spec(target, config.speculation.exit_layer or 0)
    tensors = {name: torch.ones(shape, dtype=torch.float16) for name, shape in (spec.matrices | spec.vectors).items()}
    return DraftHead(Head(spec, tensors | {VOCABULARY: torch.arange(spec.vocabulary)}), head_storage(config), False)
