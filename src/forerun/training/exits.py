"""Whether a head should also read the target's first layers, and how many."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from forerun.drafters.head.drafter import level_cost
from forerun.drafters.head.folder import Head
from forerun.drafters.head.model import HeadModel
from forerun.drafters.head.network import deepest_exit
from forerun.ops.types import Storage
from forerun.paging.layout import CacheSizes
from forerun.runtime.cache import KVCache
from forerun.runtime.model import Model
from forerun.runtime.runner import Runner
from forerun.runtime.spec import ModelSpec
from forerun.runtime.timing import time_passes
from forerun.training.torch_head import Acceptance
from forerun.training.trainer import Fitted

logger = logging.getLogger("forerun.training")

_MOST_GAIN = 0.1  # in acceptance; an exit that would not pay even with this much is not worth a fit
_DEEPEST = 8  # levels of a tree


class Costs(NamedTuple):
    """What a level of the head and one layer of the target take, as shares of a pass."""

    head: float
    layer: float

    def speed(self, acceptance: Acceptance, exit_layer: int, gain: float = 0.0) -> float:
        """The speed-up that the best depth of tree should give, if `gain` were added to the acceptance."""
        other_guesses = (acceptance.within_three - acceptance.first) / 2  # a tree has room for some
        tokens = reach = best = 1.0
        for depth in range(1, _DEEPEST + 1):
            reach *= min((acceptance.second_level if depth > 1 else acceptance.first) + other_guesses + gain, 1)
            tokens += reach
            best = max(best, tokens / (1 + depth * (self.head + exit_layer * self.layer)))
        return best


def measure_costs(head: Head, model: Model, dtype: Storage) -> Costs:
    """For one request, on the model's device and with a KV cache of `dtype`."""
    runner = Runner(model, KVCache(model.ops, model.spec, CacheSizes(0), dtype))

    def run(rows: int) -> None:
        model.logits(runner.run_first(runner.sample(rows), model.spec.layers, scratch=True))

    seconds = time_passes(model.ops, run, [1])[1]
    level = level_cost(HeadModel(head, model, "int8"), None).rows(1)
    return Costs(level / seconds, model.layer_bytes() / model.pass_bytes / model.spec.layers)


def choose_exit(plain: Fitted, costs: Costs, target: ModelSpec, fit: Callable[[Head], Fitted]) -> Fitted:
    """The head as it is, or fitted further with an exit. Ever deeper ones are tried for as long as they are faster."""
    best, speed = plain, costs.speed(plain.acceptance, 0)
    for layers in _doubling(deepest_exit(target)):
        if costs.speed(plain.acceptance, layers, _MOST_GAIN) <= speed:
            logger.info("An exit after layer %d would cost more than it could gain.", layers)
            break
        tried = fit(with_exit(plain.head, layers))
        ratio = costs.speed(tried.acceptance, layers) / speed
        logger.info("An exit after layer %d should give %.2f times the speed. %s", layers, ratio, tried.acceptance)
        if ratio <= 1:
            break
        best, speed = tried, ratio * speed
    return best


def with_exit(head: Head, layers: int) -> Head:
    """A head that has no exit, given one whose weights are zero."""
    spec = replace(head.spec, exit_layer=layers)
    blank = {name: torch.zeros(shape) for name, shape in (spec.matrices | spec.vectors).items()}
    return Head(spec, blank | dict(head.tensors))


def _doubling(most: int) -> Iterator[int]:
    return (1 << power for power in range(most.bit_length()))
