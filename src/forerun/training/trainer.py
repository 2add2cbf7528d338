"""The trainer, which `forerun train` and an idle engine both run. They differ only in when they call what."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.drafters.head.folder import Head, write_head
from forerun.drafters.head.network import HeadSpec
from forerun.ops.threads import available_threads
from forerun.ops.torch_threads import set_own_torch_threads
from forerun.runtime.model import Model
from forerun.training.dataset import SHARD_TOKENS, Dataset, Example
from forerun.training.fit import Fit
from forerun.training.frozen_target import FrozenTarget
from forerun.training.generator import DataGenerator
from forerun.training.pausing import NO_PAUSE, Pauser
from forerun.training.split import Split
from forerun.training.torch_head import Acceptance, TorchHead


class Fitted(NamedTuple):
    head: Head
    acceptance: Acceptance
    gain: float
    """Its score less the baseline's, on the same held-out tokens."""
    tokens: int
    steps: int
    seconds: float


def fitting_threads(config: EngineConfig) -> int:
    """PyTorch's threads for a fit. Call it before this thread's first pass, which sets PyTorch to one thread."""
    return config.threads or min(torch.get_num_threads(), available_threads())


class Trainer:
    """Has the target generate examples, fits heads to examples, and saves heads."""

    def __init__(
        self, target: Model, checkpoint: Checkpoint, dataset: Dataset, threads: int, pause: Pauser = NO_PAUSE
    ) -> None:
        """`threads` are PyTorch's, for fitting."""
        self.target, self.checkpoint, self.dataset, self.pause = target, checkpoint, dataset, pause
        self._threads = threads

    def generate(self, generator: DataGenerator, is_enough: Callable[[int, float], bool]) -> None:
        """Add examples to the dataset until `is_enough(tokens, seconds)`, which count those of earlier runs too."""
        dataset, clock = self.dataset, self.pause.clock
        earlier_tokens, earlier_seconds = dataset.tokens, dataset.seconds
        began = saved = clock()
        examples: list[Example] = []
        try:
            while not is_enough(earlier_tokens + generator.tokens, earlier_seconds + clock() - began):
                examples += generator.step()
                if sum(len(example.hidden) for example in examples) >= SHARD_TOKENS:
                    full, examples, now = examples, [], clock()
                    dataset.add(full, now - saved)
                    saved = now
        finally:  # Ctrl-C, too, keeps the texts that were being written.
            if examples := examples + self.pause.during(generator.close):
                dataset.add(examples, clock() - saved)

    def fit(
        self,
        start: Head | HeadSpec,
        split: Split,
        epochs: int,
        seconds: float = math.inf,
        state: Path | None = None,
        baseline: Head | None = None,
        watch: Callable[[Fit], None] = lambda fit: None,
    ) -> Fitted:
        """Fit a head further, or a new one of these sizes. A fit that was saved at `state` is resumed.

        `watch` is called before the first step and after each.
        """
        set_own_torch_threads(self._threads)  # the target's passes had made PyTorch serial
        frozen = FrozenTarget(self.target, self.pause)
        fit = Fit(start, frozen, split, epochs, seconds, state, self.pause)
        watch(fit)
        for _ in fit.run():
            watch(fit)
        acceptance = fit.acceptance()
        before = TorchHead(baseline, frozen, self.pause).acceptance(fit.held_out).score if baseline else 0.0
        return Fitted(fit.trainable.head(), acceptance, acceptance.score - before, split.tokens, fit.steps, fit.seconds)

    def save(self, folder: Path, fitted: Fitted, **notes: object) -> None:
        notes = {"tokens": fitted.tokens, **notes, "held_out": fitted.acceptance._asdict()}
        self.pause.during(lambda: write_head(folder, fitted.head, self.checkpoint, notes))
