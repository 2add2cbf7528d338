"""Finds, sizes and loads a head for self-drafting."""

import shlex
from typing import Self

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.config.speculation import SELF
from forerun.drafters.head.drafter import HeadDrafter
from forerun.drafters.head.folder import VOCABULARY, Head, cached_head, is_head, read_head
from forerun.drafters.head.model import HeadModel, head_bytes, head_spec
from forerun.drafters.spec import DrafterSpec, Host, NoDrafter, Setup
from forerun.drafters.top_k import TopK
from forerun.errors import InputError
from forerun.runtime.footprint import Footprint
from forerun.runtime.spec import ModelSpec

_TOP_K = 48  # tokens that a confidence is judged among: a head spreads its bets wider than a draft model does
_WORTH_COPYING = 0.85  # of the target's size: an int4 copy that is any larger drafts no faster than the target runs


class HeadDrafterSpec(DrafterSpec):
    title, keyword = "head", SELF
    own_settings = ("exit_layer",)
    joins_others = True

    def __init__(self, setup: Setup, source: Checkpoint | None = None) -> None:
        """Without a `source` it is blank, and holds the place of the first head that is learnt."""
        super().__init__(setup, source)
        asked = setup.config.speculation.exit_layer
        self._head = read_head(source, setup.checkpoint, setup.target) if source else _blank(setup.target, asked or 0)
        sizes = self._head.spec
        if source and asked not in (None, sizes.exit_layer):
            raise InputError(
                f"exit_layer is {asked}, but the head {source.name} was trained with {sizes.exit_layer}. "
                f"Drop it, or run `forerun train --exit-layer {asked}`."
            )
        self.taps, self.programs = sizes.taps, [sizes.program]
        self.footprint = Footprint(head_bytes(sizes, self.storage))

    @classmethod
    def claims(cls, setup: Setup, source: Checkpoint) -> bool:
        return is_head(source.config)

    @classmethod
    def find(cls, setup: Setup) -> Self:
        config = setup.config
        if setup.target.last_norm is None and config.speculation.model != SELF and not config.speculation.exit_layer:
            raise NoDrafter
        head_spec(setup.target, config.speculation.exit_layer or 0)  # refuses an exit that this model cannot have
        if folder := cached_head(setup.checkpoint):
            return cls(setup, Checkpoint.open(folder))
        if config.learns:
            raise NoDrafter("A head joins in once it has been learnt.")
        if config.speculation.model == SELF:
            raise NoDrafter(f"This model has no head. {_how_to_train(config)}{_how_to_copy(config, setup.target)}")
        raise NoDrafter(_how_to_train(config))

    def load(self, host: Host) -> HeadDrafter:
        target = host.runner.model
        top_k = TopK(target.ops, self.width, self.rejection, _TOP_K)
        model = HeadModel(self._head, target, self.storage)
        return HeadDrafter(model, host.runner, top_k, self.max_length, trained=self.source is not None)


def _blank(target: ModelSpec, exit_layer: int) -> Head:
    spec = head_spec(target, exit_layer)
    tensors = {name: torch.ones(shape, dtype=torch.float16) for name, shape in (spec.matrices | spec.vectors).items()}
    return Head(spec, tensors | {VOCABULARY: torch.arange(spec.vocabulary)})


def _how_to_train(config: EngineConfig) -> str:
    revision = ["--revision", config.revision] if config.revision else []
    early = [] if (layers := config.speculation.exit_layer) is None else ["--exit-layer", str(layers)]
    return (
        f"To train a head, run `{shlex.join(['forerun', 'train', config.model, *revision, *early])}`, or add --learn."
    )


def _how_to_copy(config: EngineConfig, spec: ModelSpec) -> str:
    """The way to draft with neither a sibling nor training. It is not offered if the target is already 4-bit."""
    if spec.weight_bytes("int4") > _WORTH_COPYING * spec.weight_bytes(config.quantization or spec.dtype):
        return ""
    return (
        f" Or, for {spec.weight_bytes('int4') / 1e9:.2f} GB and a second cache, let an int4 copy of the model draft: "
        "name it as its own speculative_model, with speculative_model_quantization 'int4'."
    )
