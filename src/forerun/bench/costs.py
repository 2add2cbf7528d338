"""What an engine's steps cost: all that a simulation of it needs to know."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from forerun.bench.steps import Step
from forerun.step import WorkerInfo

_LEAST_STEPS = 4  # fewer say more of luck than of a drafter


@dataclass(frozen=True)
class StepCosts:
    """What a step without guesses takes. Its `load` has each sequence's rows, and the tokens before those."""

    rows: list[float]
    seconds: list[float]
    """The time spent on the weights, for each of the ascending counts in `rows`."""
    key_read: float = 0.0
    """Seconds for each token in a sequence's cache, and for each row that attends to one."""
    key_use: float = 0.0
    window: int | None = None
    window_read: float = 0.0
    """The same two for the sliding layers, which see `window` tokens at most."""
    window_use: float = 0.0
    state: float = 0.0
    """Seconds for each sequence's recurrent state, where `seconds` do not include them."""

    def __post_init__(self) -> None:
        _check_curves(self.rows, self.seconds)
        costs = self.key_read, self.key_use, self.window or 0, self.window_read, self.window_use, self.state
        if not all(0 <= cost < math.inf for cost in costs):
            raise ValueError("the costs of keys and states must be finite and not negative")

    def step(self, load: Sequence[tuple[int, int]]) -> float:
        rows = sum(rows for rows, _ in load)
        weights = float(np.interp(rows, self.rows, self.seconds)) * max(rows / self.rows[-1], 1)
        return weights + self.keys(load) + len(load) * self.state

    def keys(self, load: Sequence[tuple[int, int]]) -> float:
        seconds = sum(context * self.key_read + rows * (context + rows / 2) * self.key_use for rows, context in load)
        if window := self.window:
            seconds += sum(min(context, window) for _, context in load) * self.window_read
            seconds += sum(rows * min(context + rows / 2, window) for rows, context in load) * self.window_use
        return seconds


@dataclass(frozen=True)
class Gains:
    """What speculation does to a step in which this many sequences decode and none reads a prompt."""

    sequences: list[float]
    tokens: list[float]
    """The mean number that each sequence writes in a step."""
    stretch: list[float]
    """The step's time, drafting included, over a plain step's."""

    def __post_init__(self) -> None:
        _check_curves(self.sequences, self.tokens, self.stretch)
        if min(self.tokens) < 1:
            raise ValueError("a step writes at least one token")

    def at(self, sequences: int) -> tuple[float, float]:
        """Tokens and stretch. Past the largest batch that is known, the gain is taken to be gone by twice that."""
        known = [*self.sequences, 2 * self.sequences[-1]]
        tokens, stretch = (np.interp(sequences, known, [*each, 1.0]) for each in (self.tokens, self.stretch))
        return float(tokens), float(stretch)


def fit_costs(
    steps: Sequence[Step], info: WorkerInfo, full: tuple[float, int], sliding: tuple[float, int] = (0, 0)
) -> StepCosts:
    """From plain steps of many sizes. `full` and `sliding` are the `ModelSpec.attention_cost` of each kind of layer.

    Attention is too small a part of these steps to be told from noise, so it is priced by its share of the bytes and
    of the arithmetic.
    """
    rough = _by_rows(steps, StepCosts([1], [1]))
    byte, flop = rough.seconds[0] / info.pass_bytes, rough.seconds[-1] / rough.rows[-1] / info.pass_flops
    attention = replace(
        rough,
        key_read=full[0] * byte,
        key_use=full[1] * flop,
        window=info.cache.window,
        window_read=sliding[0] * byte,
        window_use=sliding[1] * flop,
    )
    return _by_rows(steps, attention)


def fit_gains(steps: Sequence[Step], plain: Sequence[Step], costs: StepCosts) -> Gains | None:
    """From speculative steps, and the plain ones that took turns with them. None if there are too few."""

    def slowness(group: Sequence[Step]) -> float:
        return sum(step.seconds for step in group) / sum(costs.step(step.load) for step in group)

    baselines = _groups((step for step in plain if step.decoding), 2)
    points = []
    for size, group in _groups((step for step in steps if step.decoding), 2).items():
        if len(group) >= _LEAST_STEPS:
            sequences = sum(step.rows for step in group)
            stretch = slowness(group) / (slowness(baselines[size]) if size in baselines else 1)
            points.append((sequences / len(group), max(sum(step.tokens for step in group) / sequences, 1), stretch))
    return Gains(*map(list, zip(*points, strict=True))) if points else None


def _check_curves(across: list[float], *curves: list[float]) -> None:
    """Costs may have been read from a file that was edited."""
    values = [value for curve in (across, *curves) for value in curve]
    if not across or across != sorted(across) or any(len(curve) != len(across) for curve in curves):
        raise ValueError("the lists must be of one length, and the first must ascend")
    if not all(0 < value < math.inf for value in values):
        raise ValueError("every figure must be finite and above 0")


def _by_rows(steps: Sequence[Step], attention: StepCosts) -> StepCosts:
    groups = _groups(steps, math.sqrt(2)).values()
    seconds = [
        median(max(step.seconds - attention.keys(step.load), step.seconds / 10) for step in group) for group in groups
    ]
    return replace(attention, rows=[median(step.rows for step in group) for group in groups], seconds=seconds)


def _groups(steps: Iterable[Step], factor: float) -> dict[int, list[Step]]:
    """Steps whose rows are nearest the same power of `factor`, from the smallest."""
    groups = defaultdict(list)
    for step in steps:
        groups[round(math.log(step.rows, factor))].append(step)
    return dict(sorted(groups.items()))
