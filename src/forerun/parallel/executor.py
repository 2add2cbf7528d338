"""The executor for several devices. The one worker stays in this process; its models are what is spread out."""

import dataclasses
import logging
from contextlib import ExitStack

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.config.room import ALONE, Room
from forerun.errors import InputError
from forerun.parallel.asynchronous.process import DraftingProcess
from forerun.parallel.child import Child
from forerun.parallel.leader import LeadingModel
from forerun.parallel.loader import ParallelLoader
from forerun.parallel.local import LocalRanks
from forerun.parallel.placement import divide_gpus, divide_machine, uses_gpus
from forerun.parallel.ranks import Ranks
from forerun.runtime.spec import check_split, read_spec
from forerun.startup import load_worker
from forerun.startup.selfcheck import checked
from forerun.step import StepPlan, StepResult
from forerun.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class ParallelExecutor:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer, room: Room = ALONE) -> None:
        check_split(checkpoint.name, read_spec(checkpoint), config.tensor_parallel_size, "tensor_parallel_size")
        with ExitStack() as cleanup:
            ranks = self._ranks = _start_ranks(config, cleanup)
            self._placement = ranks.placements[0]
            with self._placement.pinned():
                ops = checked(self._placement.create_ops(config.backend), config, read_spec(checkpoint))
            if ops.device.type == "cuda" and ops.name == "reference":  # rank 0's self-check stands for the other GPUs
                config = dataclasses.replace(config, backend="reference")
            drafting = None
            if config.speculation.asynchronous:
                drafting = Child(DraftingProcess)
                cleanup.callback(drafting.stop)
                drafting.start("prepare", config, ranks.placements[-1], checkpoint)
            with self._placement.pinned():
                if ranks.followers:
                    ranks.connect(ops, config.backend)
                loader = ParallelLoader(config, ops, ranks, drafting)
                self.worker = load_worker(config, checkpoint, tokenizer, loader, room)
            self._cleanup = cleanup.pop_all()
        self._pinned = False
        self.info, self.disk = self.worker.info, self.worker.disk
        if isinstance(target := self.worker.runner.model, LeadingModel):
            held, read = zip(*target.sizes, strict=True)
            self.info = dataclasses.replace(self.info, weight_bytes=sum(held), pass_bytes=sum(read))
            shares = (f"{count / 1e9:.2f} GB on {at}" for count, at in zip(held, ranks.addresses, strict=True))
            logger.info("The target's weights are split among %d ranks: %s.", len(held), ", ".join(shares))

    def run(self, plan: StepPlan) -> StepResult:
        if not self._pinned:  # the engine's thread is not the one that loaded
            self._placement.pin()
            self._pinned = True
        result = self.worker.run(plan)
        self._ranks.raise_if_failed()  # aborting NCCL lets a pass end, with buffers that nobody filled
        return result

    def reset_prefix_cache(self) -> None:
        self.worker.reset_prefix_cache()

    def close(self) -> None:
        with self._cleanup:
            self.worker.close()


def _start_ranks(config: EngineConfig, cleanup: ExitStack) -> Ranks:
    size, drafter, gpus = config.tensor_parallel_size, config.speculation.asynchronous, uses_gpus(config)
    if ":" in config.device:
        raise InputError(
            f"device is {config.device!r}, but these settings use several GPUs. Choose them with CUDA_VISIBLE_DEVICES."
        )
    if config.distributed_executor_backend != "ray":
        if gpus:
            return LocalRanks(size, divide_gpus(size, drafter, torch.cuda.device_count()), cleanup)
        return LocalRanks(size, divide_machine(size, drafter, config.threads), cleanup)
    try:
        from forerun.parallel.cluster import RayRanks
    except ImportError as error:
        raise InputError(f"Ray cannot be loaded ({error}). Install it with: pip install ray") from error
    return RayRanks(size, drafter, gpus, cleanup, config.threads)
