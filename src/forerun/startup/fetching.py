"""Downloads all that a start would, and loads none of it."""

import sys

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.speculators import open_target
from forerun.config import EngineConfig
from forerun.drafters.siblings import general_drafter_for, sibling_of
from forerun.drafters.spec import Setup
from forerun.errors import ModelError
from forerun.ops import create_ops
from forerun.ops.platform import Memory
from forerun.runtime.spec import read_spec
from forerun.startup.budget import Budget
from forerun.startup.drafting import choose_drafters


def fetch_models(config: EngineConfig) -> list[Checkpoint]:
    """The target and its drafters. What cannot run is refused before a weight is fetched, but memory plays no part:
    what is free now says little about the day, or the machine, on which the model will run."""
    config, target = open_target(config)
    spec = read_spec(target)
    target.fetch_weights()
    budget = Budget(config, spec, config.dtype_for(spec.dtype), Memory(sys.maxsize, sys.maxsize))
    ops = create_ops(config.backend, config.device, threads=1)
    sources = [each.source for each in choose_drafters(Setup(config, target, spec, ops), budget) if each.source]
    is_auto = config.speculation.model == "auto" and not config.speculative_config
    if is_auto and not sources and (wanted := sibling_of(spec) or general_drafter_for(spec, config, ops.platform)):
        raise ModelError(  # A start goes on without it, but a script that prepares a machine must learn of this.
            f"{target.name} is on disk, but its drafter {wanted} could not be fetched. "
            "Try again, or do without it by --speculative-model none."
        )
    return [target, *(source for source in sources if source is not target)]
