"""Gradient descent on a head, with checkpoints so that a kill loses a minute at most."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from forerun.checkpoints.writing import write_tensors
from forerun.drafters.head.folder import Head
from forerun.drafters.head.network import HeadSpec
from forerun.errors import InputError, ModelError
from forerun.ops.torch_threads import restoring_torch_threads
from forerun.training.dataset import Example
from forerun.training.first_layers import exit_states
from forerun.training.frozen_target import FrozenTarget
from forerun.training.pausing import NO_PAUSE, Pauser
from forerun.training.split import Split
from forerun.training.token_table import TokenTable
from forerun.training.torch_head import Acceptance
from forerun.training.trainable_head import TrainableHead

logger = logging.getLogger("forerun.training")

_VERSION = 1
_BATCH = 256
_RATE = 2e-3  # the peak learning rate of the matrices
_VECTOR_RATE = 1e-2
_WEIGHT_DECAY = 0.1
_WARM_UP_STEPS = 15
_DECAY_SHARE = 0.7  # the last part of a fit, over which the learning rate falls to 0
_MOST_GRADIENT_NORM = 1.0
_DEEPER = 0.4  # the chance that an example lies one more level down a tree
_SAVE_SECONDS = 60.0


class TooFewTokens(InputError):
    pass


class Fit:
    """Ends after `epochs` passes over the examples or after `seconds`. Its learning rate falls toward that end."""

    def __init__(
        self,
        start: Head | HeadSpec,
        frozen: FrozenTarget,
        split: Split,
        epochs: int,
        seconds: float,
        path: Path | None,
        pause: Pauser = NO_PAUSE,
    ) -> None:
        """Resumes the checkpoint at `path` if that is of the same head and data. Otherwise it begins from `start`."""
        self._windows, self._pause = split.windows, pause
        spec = start if isinstance(start, HeadSpec) else start.spec
        self._target, self._exit_layer = frozen.model, spec.exit_layer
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
        adam = partial(torch.optim.AdamW, betas=(0.9, 0.98), fused=True)
        # Each matrix has an optimizer of its own, so that a step can pause between them.
        self._optimizers = [(adam([learned[name]], weight_decay=_WEIGHT_DECAY), _RATE) for name in spec.matrices]
        vectors = [x for name, x in learned.items() if name in spec.vectors]
        self._optimizers.append((adam(vectors, weight_decay=0.0), _VECTOR_RATE))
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
        if path:
            self._restore(path)

    def run(self) -> Iterator[None]:
        """Yields after each step."""
        clock, batches = self._pause.clock, self._batches()
        saved = clock()
        while self.progress < 1:
            began = clock()
            self._step(*next(batches))
            self.seconds += clock() - began
            self.progress = min(max(self.steps / self._planned_steps, self.seconds / self._allowed_seconds), 1.0)
            if self._path and (self.progress == 1 or clock() - saved >= _SAVE_SECONDS):
                self._save(self._path)
                saved = clock()
            yield
        self._pause.during(self._loaded.clear)

    def acceptance(self) -> Acceptance:
        return self.trainable.acceptance(self.held_out)

    def _step(self, window: int, rows: Tensor) -> None:
        table = self._read(window)
        assert table
        self.steps += 1
        depths = torch.empty(len(rows)).geometric_(1 - _DEEPER, generator=self._random).long()
        loss = self.trainable.loss(table, rows, depths.minimum(table.earlier[rows]) - 1)
        if not loss.isfinite():
            raise ModelError("The fit has diverged. If the target overflows, use --dtype bfloat16.")
        self._pause()
        with torch.autograd.set_multithreading_enabled(False):  # the hooks that pause must run on this thread
            loss.backward()
        self._pause()
        torch.nn.utils.clip_grad_norm_(self.trainable.learned.values(), _MOST_GRADIENT_NORM)
        share = min(self.steps / _WARM_UP_STEPS, 1) * min((1 - self.progress) / _DECAY_SHARE, 1)
        for optimizer, peak in self._optimizers:
            self._pause()
            optimizer.param_groups[0]["lr"] = share * peak
            optimizer.step()
            optimizer.zero_grad()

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
            self._pause.during(self._loaded.clear)  # freeing a gigabyte takes a while
            examples = self._windows[window]()
            self._loaded[window] = self._table(examples) if examples else None
        return self._loaded[window]

    def _table(self, examples: Sequence[Example]) -> TokenTable:
        with restoring_torch_threads():  # a pass makes PyTorch serial
            exits = exit_states(self._target, self._exit_layer, examples) if self._exit_layer else None
        return TokenTable(examples, self._pause, exits)

    def _moments(self) -> dict[str, tuple[Tensor, dict[str, Tensor]]]:
        """Each learned tensor and its optimizer's state, under the prefix that a checkpoint gives them."""
        states = [(x, each.state[x]) for each, _ in self._optimizers for x in each.param_groups[0]["params"]]
        return {f"optimizer/{place}/": pair for place, pair in enumerate(states)}

    def _save(self, path: Path) -> None:
        tensors = self.trainable.tensors | {"random": self._random.get_state()}
        for prefix, (_, state) in self._moments().items():
            tensors |= {prefix + name: moment for name, moment in state.items()}
        notes = {"identity": self._identity, "counters": json.dumps([self.steps, self.progress, self.seconds])}
        on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
        self._pause.during(lambda: write_tensors(path, on_host, notes))

    def _restore(self, path: Path) -> None:
        notes, tensors = self._pause.during(lambda: _read_checkpoint(path))
        if notes.get("identity") != self._identity:
            return
        steps, progress, seconds = json.loads(notes["counters"])
        if progress == 1 and steps < self._planned_steps and seconds < self._allowed_seconds:
            logger.info("The last fit ran out of time and there is more now, so fitting starts over.")
            return
        self.steps, self.progress, self.seconds = steps, progress, seconds
        self._random.set_state(tensors["random"])
        for name, tensor in self.trainable.tensors.items():
            self._pause()
            tensor.detach().copy_(tensors[name])
        for prefix, (x, state) in self._moments().items():
            # Some checkpoints number the vectors in another order. Their moments then begin anew.
            if tensors[prefix + "exp_avg"].shape == x.shape:
                state |= {name: tensors[prefix + name].to(x.device) for name in ("step", "exp_avg", "exp_avg_sq")}
        logger.info("Resuming the fit at %.0f%%.", 100 * self.progress)


def _read_checkpoint(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Its notes and its tensors, which are empty if it is missing or damaged."""
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError:
        logger.warning("%s is damaged, so fitting starts over. What the target scored is kept.", path)
    except FileNotFoundError:
        pass
    return {}, {}
