"""A record of the steps that an engine runs."""

import time
from typing import NamedTuple

from forerun.engine.executor import Executor
from forerun.step import StepPlan, StepResult


class Step(NamedTuple):
    load: list[tuple[int, int]]
    """For each sequence: its rows, guesses aside, and the tokens before them."""
    decoding: bool
    """Whether it read no prompt."""
    tokens: int
    seconds: float

    @property
    def rows(self) -> int:
        return sum(rows for rows, _ in self.load)


class StepRecorder:
    """An executor that notes each step of another."""

    def __init__(self, executor: Executor) -> None:
        self.info = executor.info
        self.disk = None  # which would spare the benchmark the reading of its prompts
        self._executor = executor
        self._steps: list[Step] = []

    def take(self) -> list[Step]:
        """The steps since the last call. The engine must be idle."""
        steps, self._steps = self._steps, []
        return steps

    def run(self, plan: StepPlan) -> StepResult:
        began = time.perf_counter()
        result = self._executor.run(plan)
        if load := [(chunk.count, chunk.start) for chunk in plan.chunks]:
            decoding = not plan.admitted and all(rows == 1 for rows, _ in load)
            tokens = sum(len(sequence.tokens) for sequence in result.sequences)
            self._steps.append(Step(load, decoding, tokens, time.perf_counter() - began))
        return result

    def reset_prefix_cache(self) -> None:
        self._executor.reset_prefix_cache()

    def close(self) -> None:
        self._executor.close()
