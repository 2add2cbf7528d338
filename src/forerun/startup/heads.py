"""Checks and loads a head for self-drafting."""

from dataclasses import dataclass

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.drafters.head.drafter import HeadDrafter
from forerun.drafters.head.folder import Head, read_head
from forerun.drafters.head.model import HeadModel, head_bytes
from forerun.drafters.ranking import Ranking
from forerun.errors import InputError, ModelError
from forerun.ops.types import Storage
from forerun.runtime.model import Model
from forerun.runtime.spec import ModelSpec
from forerun.startup.budget import Budget, Footprint

_RIVALS = 48  # a head spreads its bets wider than a draft model does


@dataclass(frozen=True)
class DraftHead:
    """A head that is known to be whole, to be this target's and to fit."""

    head: Head
    storage: Storage

    @property
    def footprint(self) -> Footprint:
        return Footprint(head_bytes(self.head.spec, self.storage))

    def load(self, config: EngineConfig, target: Model, width: int, max_model_len: int) -> HeadDrafter:
        settings = config.speculation
        ranking = Ranking(target.ops, width, settings.verification == "rejection", _RIVALS)
        return HeadDrafter(HeadModel(self.head, target, self.storage), ranking, settings.max_model_len or max_model_len)


def open_head(
    source: Checkpoint, config: EngineConfig, target: Checkpoint, spec: ModelSpec, budget: Budget
) -> DraftHead:
    settings = config.speculation
    if reason := settings.needs_draft_model:
        raise InputError(f"{reason} is for a draft model, but {source.name} is a head, which runs beside its target.")
    storages: dict[str, Storage] = {"none": "float16", "int4": "int4"}
    draft = DraftHead(read_head(source, target, spec), storages.get(settings.quantization, "int8"))
    if shortfall := budget.shortfall(draft.footprint):
        raise ModelError(
            f"There is no room for the head {source.name}: with it the engine {shortfall}. "
            "Lookup (speculative_model '[ngram]') needs none."
        )
    return draft
