"""Where steps run."""

from typing import TYPE_CHECKING, Protocol

from forerun.config import EngineConfig
from forerun.step import StepPlan, StepResult, WorkerInfo
from forerun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from forerun.checkpoints.checkpoint import Checkpoint
    from forerun.worker import Worker


class Executor(Protocol):
    """Carries plans to the workers and results back. Once it is built, only the engine's thread calls it."""

    @property
    def info(self) -> WorkerInfo: ...

    @property
    def worker(self) -> "Worker":
        """The one in this process."""

    def run(self, plan: StepPlan) -> StepResult:
        """One sequence's fault is that sequence's `error`. An exception ends the engine."""

    def reset_prefix_cache(self) -> None:
        """Forget the prefixes that drafters have cached."""

    def close(self) -> None: ...


def start_executor(config: EngineConfig, checkpoint: "Checkpoint", tokenizer: Tokenizer) -> Executor:
    """The executor that the settings call for."""
    if config.in_process:
        return start_in_process(config, checkpoint, tokenizer)
    from forerun.parallel import ParallelExecutor

    return ParallelExecutor(config, checkpoint, tokenizer)


def start_in_process(config: EngineConfig, checkpoint: "Checkpoint", tokenizer: Tokenizer) -> Executor:
    """Load the models into this process, where a worker is its own executor."""
    from forerun.startup import load_worker

    return load_worker(config, checkpoint, tokenizer)
