"""Fits a head to examples, in a way that a kill sets back by a minute at most."""

import json
import logging
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from forerun.drafters.head.folder import Head
from forerun.drafters.head.network import HeadSpec
from forerun.errors import InputError, ModelError
from forerun.files.atomic import write_atomically
from forerun.training.dataset import Example
from forerun.training.first_layers import exit_states
from forerun.training.frozen_target import FrozenTarget, Pause, never_pause
from forerun.training.split import Split
from forerun.training.token_table import TokenTable
from forerun.training.torch_head import Acceptance
from forerun.training.trainable_head import TrainableHead

logger = logging.getLogger("forerun.training")

_VERSION = 1
_BATCH = 256
_RATE = 2e-3
_VECTOR_RATE = 1e-2
_WEIGHT_DECAY = 0.1
_WARM_UP_STEPS = 15
_DEEPER = 0.4  # the chance that an example lies one more level down a tree
_SAVE_SECONDS = 60.0


class TooFewTokens(InputError):
    pass


class Fit:
    """Ends after `epochs` passes over the examples or after `seconds`, and lowers its rate toward the nearer end."""

    def __init__(
        self,
        start: Head | HeadSpec,
        frozen: FrozenTarget,
        split: Split,
        epochs: int,
        seconds: float,
        path: Path | None,
        pause: Pause = never_pause,
    ) -> None:
        """It goes on from the state saved at `path`, if that was fitted to as many tokens, and else from `start`."""
        self._windows, self._pause = split.windows, pause
        spec = start if isinstance(start, HeadSpec) else start.spec
        self._target, self._exit_layer = frozen.target, spec.exit_layer
        self._loaded: dict[int, TokenTable | None] = {}
        first = self._read(0) if split.windows else None
        held_out = self._table(split.held_out) if split.held_out else None
        if not (first and len(first.usable) and held_out and len(held_out.answers)):
            raise TooFewTokens(
                f"The target has scored only {split.tokens:,} tokens, too few to train on and to hold some out. "
                "Run again with more --minutes or --tokens: what it has done is kept."
            )
        self.held_out = held_out
        self._random = torch.Generator().manual_seed(0 if isinstance(start, HeadSpec) else split.tokens)
        self.trainable = TrainableHead(start, frozen, first, self._random, pause)
        learned = self.trainable.learned
        groups = [
            {"params": [learned[name] for name in spec.matrices], "peak": _RATE, "weight_decay": _WEIGHT_DECAY},
            {"params": [x for name, x in learned.items() if name in spec.vectors], "peak": _VECTOR_RATE},
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
        self._planned_steps = math.ceil(epochs * split.tokens / _BATCH)
        self._allowed_seconds = seconds
        self._path = path
        self._identity = f"{_VERSION} {spec} {split.tokens} {epochs}" + (
            f" {spec.exit_layer}" if spec.exit_layer else ""
        )
        self.steps = 0
        self.progress = 0.0
        """From 0 to 1."""
        self.seconds = 0.0
        self._restore()

    def run(self) -> Iterator[None]:
        """Yields after each step."""
        saved = time.monotonic()
        batches = self._batches()
        while self.progress < 1:
            began = time.monotonic()
            self._step(*next(batches))
            now = time.monotonic()
            self.seconds += now - began
            self.progress = min(max(self.steps / self._planned_steps, self.seconds / self._allowed_seconds), 1.0)
            if self.progress == 1 or now - saved >= _SAVE_SECONDS:
                self._save()
                saved = time.monotonic()
            yield

    def acceptance(self) -> Acceptance:
        return self.trainable.acceptance(self.held_out)

    def _step(self, window: int, rows: Tensor) -> None:
        table = self._read(window)
        assert table
        self.steps += 1
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak"] * min(self.steps / _WARM_UP_STEPS, 1) * min((1 - self.progress) / 0.7, 1)
        depths = torch.empty(len(rows)).geometric_(1 - _DEEPER, generator=self._random).long()
        loss = self.trainable.loss(table, rows, depths.minimum(table.earlier[rows]) - 1)
        if not loss.isfinite():
            raise ModelError("The fit has diverged. If the target overflows, use --dtype bfloat16.")
        self._optimizer.zero_grad()
        loss.backward()
        self._pause()
        torch.nn.utils.clip_grad_norm_(self.trainable.learned.values(), 1.0)
        self._optimizer.step()

    def _batches(self) -> Iterator[tuple[int, Tensor]]:
        while True:
            for window in torch.randperm(len(self._windows), generator=self._random).tolist():
                if len(order := self._shuffled(window)):
                    yield from ((window, rows) for rows in order.tensor_split(math.ceil(len(order) / _BATCH)))

    def _shuffled(self, window: int) -> Tensor:
        rows = table.usable if (table := self._read(window)) else torch.empty(0)
        return rows[torch.randperm(len(rows), generator=self._random)]

    def _read(self, window: int) -> TokenTable | None:
        """One window is in memory at a time. None if all its examples are held out."""
        if window not in self._loaded:
            self._loaded.clear()
            examples = self._windows[window]()
            self._loaded[window] = self._table(examples) if examples else None
        return self._loaded[window]

    def _table(self, examples: Sequence[Example]) -> TokenTable:
        exits = exit_states(self._target, self._exit_layer, examples) if self._exit_layer else None
        return TokenTable(examples, self._pause, exits)

    def _save(self) -> None:
        if self._path is None:
            return
        self._pause()
        tensors = self.trainable.tensors | {"random": self._random.get_state()}
        for place, moments in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{place}/{name}": moment for name, moment in moments.items()}
        notes = {"identity": self._identity, "counters": json.dumps([self.steps, self.progress, self.seconds])}
        write_atomically(self._path, save({name: x.detach().cpu().contiguous() for name, x in tensors.items()}, notes))

    def _restore(self) -> None:
        if self._path is None:
            return
        try:
            with safe_open(self._path, "pt") as file:
                notes = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except FileNotFoundError:
            return
        except SafetensorError:
            logger.warning("%s is damaged, so fitting starts over. What the target scored is kept.", self._path)
            return
        if notes.get("identity") != self._identity:
            return
        steps, progress, seconds = json.loads(notes["counters"])
        if progress == 1 and steps < self._planned_steps and seconds < self._allowed_seconds:
            logger.info("The last fit ran out of time and there is more now, so fitting starts over.")
            return
        self.steps, self.progress, self.seconds = steps, progress, seconds
        self._random.set_state(tensors.pop("random"))
        for name, tensor in self.trainable.tensors.items():
            tensor.detach().copy_(tensors.pop(name))
        optimizer = self._optimizer.state_dict()
        for key, moment in tensors.items():
            _, place, name = key.split("/")
            optimizer["state"].setdefault(int(place), {})[name] = moment
        self._optimizer.load_state_dict(optimizer)
        logger.info("Resuming the fit at %.0f%%.", 100 * self.progress)
