"""Where steps run."""

from typing import TYPE_CHECKING, Protocol

from forerun.config import EngineConfig
from forerun.config.room import ALONE, Room
from forerun.paging import Disk
from forerun.step import StepPlan, StepResult, WorkerInfo
from forerun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from forerun.checkpoints.checkpoint import Checkpoint


class Executor(Protocol):
    """Carries plans to the workers and results back. Once it is built, only the engine's thread calls it."""

    @property
    def info(self) -> WorkerInfo: ...

    @property
    def disk(self) -> Disk | None:
        """Where the target's cached prefixes are kept, if `prefix_cache_dir` is set."""

    def run(self, plan: StepPlan) -> StepResult:
        """One sequence's fault is that sequence's `error`. An exception ends the engine."""

    def reset_prefix_cache(self) -> None:
        """Forget the prefixes that drafters have cached, and those on disk."""

    def close(self) -> None: ...


def start_executor(
    config: EngineConfig, checkpoint: "Checkpoint", tokenizer: Tokenizer, room: Room = ALONE
) -> Executor:
    """The executor that the settings call for."""
    if config.in_process:
        from forerun.startup import load_worker

        return load_worker(config, checkpoint, tokenizer, room=room)  # A worker is its own executor.
    from forerun.parallel import ParallelExecutor

    return ParallelExecutor(config, checkpoint, tokenizer, room)
