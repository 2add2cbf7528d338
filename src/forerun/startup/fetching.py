"""Downloads all that a start would, and loads none of it."""

import sys

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.speculators import open_target
from forerun.config import EngineConfig
from forerun.drafters.spec import Setup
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
    drafters = choose_drafters(
        Setup(config, target, spec, create_ops(config.backend, config.device, threads=1)), budget
    )
    return [target, *(each.source for each in drafters if each.source and each.source is not target)]
