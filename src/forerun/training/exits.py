"""Whether a head should also read the target's first layers, and how many."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from forerun.drafters.head.drafter import level_cost
from forerun.drafters.head.folder import Head
from forerun.drafters.head.model import HeadModel
from forerun.drafters.head.network import deepest_exit
from forerun.runtime.runner import Runner
from forerun.runtime.spec import ModelSpec
from forerun.training.torch_head import Acceptance

logger = logging.getLogger("forerun.training")

_MOST_GAIN = 0.1  # in acceptance; an exit that would not pay even with this much is not worth a fit
_DEEPEST = 8  # levels of a tree
_TIMINGS = 5


class Costs(NamedTuple):
    """As shares of a pass."""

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


def measure_costs(head: Head, runner: Runner) -> Costs:
    """For one request, on the device and in the format that `runner` has."""
    model, (segment,) = runner.model, runner.sample(1)
    seconds = math.inf
    for _ in range(_TIMINGS):
        began = time.perf_counter()
        model.logits(runner.run_first([segment], model.spec.layers, scratch=True)).sum().item()
        seconds = min(seconds, time.perf_counter() - began)
    level = level_cost(HeadModel(head, model, "int8"), None).rows(1)
    return Costs(level / seconds, model.layer_bytes() / model.pass_bytes / model.spec.layers)


def choose_exit(
    head: Head, acceptance: Acceptance, costs: Costs, target: ModelSpec, fit: Callable[[Head], tuple[Head, Acceptance]]
) -> tuple[Head, Acceptance]:
    """The head as it is, or fitted further with an exit. Ever deeper ones are tried for as long as they are faster."""
    best, speed = (head, acceptance), costs.speed(acceptance, 0)
    for layers in _doubling(deepest_exit(target)):
        if costs.speed(acceptance, layers, _MOST_GAIN) <= speed:
            logger.info("An exit after layer %d would cost more than it could gain.", layers)
            break
        tried = fit(with_exit(head, layers))
        expected = costs.speed(tried[1], layers)
        logger.info("An exit after layer %d should give %.2f times the speed. %s", layers, expected / speed, tried[1])
        if expected <= speed:
            break
        best, speed = tried, expected
    return best


def with_exit(head: Head, layers: int) -> Head:
    """A head that has none, given an exit to which it does not yet attend."""
    spec = replace(head.spec, exit_layer=layers)
    blank = {name: torch.zeros(shape) for name, shape in (spec.matrices | spec.vectors).items()}
    return Head(spec, blank | dict(head.tensors))


def _doubling(most: int) -> Iterator[int]:
    return (1 << power for power in range(most.bit_length()))
