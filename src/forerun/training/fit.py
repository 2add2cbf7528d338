"""Fits a head to a corpus, in a way that a kill sets back by a minute at most."""

import itertools
import json
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from forerun.drafters.head.network import HeadSpec
from forerun.errors import InputError, ModelError
from forerun.files.atomic import write_atomically
from forerun.training.corpus import Corpus, Shard
from forerun.training.examples import Examples
from forerun.training.student import Student, Tables

logger = logging.getLogger("forerun.training")

_VERSION = 1
_BATCH = 256
_RATE = 2e-3
_VECTOR_RATE = 1e-2
_WEIGHT_DECAY = 0.1
_WARM_UP_STEPS = 15
_DEEPER = 0.4  # the chance that an example lies one more level down a tree
_WINDOW_TOKENS = 150_000  # of the corpus, in memory at a time
_SCORED_TOKENS = 4096
_SAVE_SECONDS = 60.0


class Acceptance(NamedTuple):
    """How often the head foresaw the target's likeliest token, in texts that it was not fitted to."""

    first: float
    within_three: float
    second_level: float
    """Its first guess, after a right one that the target has not read."""
    tokens: int


class Fit:
    """Ends after `epochs` passes over the corpus or after `seconds`, and lowers its rate toward whichever is nearer."""

    def __init__(self, spec: HeadSpec, tables: Tables, corpus: Corpus, epochs: int, seconds: float, path: Path) -> None:
        """It goes on from the state saved at `path`, if that was fitted to the same corpus."""
        self._corpus = corpus
        self._windows = _windows(corpus.shards)
        first = self._read(0) if corpus.shards else None
        if first is None or not len(first.training) or not len(first.held_out):
            raise InputError(
                f"The target has scored only {corpus.tokens:,} tokens, too few to train on and to hold some out. "
                "Run again with more --minutes or --tokens: what it has done is kept."
            )
        self._first = first
        """The one window that stays in memory. Acceptance is scored on its held-out texts."""
        self._random = torch.Generator().manual_seed(0)
        self.student = Student(spec, tables, self._first, self._random)
        learned = self.student.learned
        groups = [
            {"params": [learned[name] for name in spec.matrices], "peak": _RATE, "weight_decay": _WEIGHT_DECAY},
            {"params": [x for name, x in learned.items() if name in spec.vectors], "peak": _VECTOR_RATE},
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
        self._planned_steps = math.ceil(epochs * corpus.tokens / _BATCH)
        self._allowed_seconds = seconds
        self._path = path
        self._identity = f"{_VERSION} {spec} {corpus.tokens} {epochs}"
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
        rows = self._first.held_out[:_SCORED_TOKENS]
        first, second = (self.student.ranks(self._first, rows, lag, 3) for lag in (0, 1))
        return Acceptance(_share(first == 0), _share(first < 3), _share(second == 0), len(rows))

    def _step(self, examples: Examples, rows: Tensor) -> None:
        self.steps += 1
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak"] * min(self.steps / _WARM_UP_STEPS, 1) * min((1 - self.progress) / 0.7, 1)
        lags = torch.empty(len(rows)).geometric_(1 - _DEEPER, generator=self._random).long()
        loss = self.student.loss(examples, rows, lags.minimum(examples.earlier[rows]) - 1)
        if not loss.isfinite():
            raise ModelError("The loss is not a number. If the target overflows, train with --dtype bfloat16.")
        self._optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.student.learned.values(), 1.0)
        self._optimizer.step()

    def _batches(self) -> Iterator[tuple[Examples, Tensor]]:
        while True:
            for window in torch.randperm(len(self._windows), generator=self._random).tolist():
                examples = self._read(window) if window else self._first
                order = examples.training[torch.randperm(len(examples.training), generator=self._random)]
                if len(order):
                    yield from ((examples, rows) for rows in order.tensor_split(math.ceil(len(order) / _BATCH)))

    def _read(self, window: int) -> Examples:
        earlier = sum(len(shard.numbers) for shards in self._windows[:window] for shard in shards)
        return Examples([lesson for shard in self._windows[window] for lesson in self._corpus.lessons(shard)], earlier)

    def _save(self) -> None:
        tensors = self.student.tensors | {"random": self._random.get_state()}
        for place, moments in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{place}/{name}": moment for name, moment in moments.items()}
        notes = {"identity": self._identity, "counters": json.dumps([self.steps, self.progress, self.seconds])}
        write_atomically(self._path, save({name: x.detach().cpu().contiguous() for name, x in tensors.items()}, notes))

    def _restore(self) -> None:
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
        for name, tensor in self.student.tensors.items():
            tensor.detach().copy_(tensors.pop(name))
        optimizer = self._optimizer.state_dict()
        for key, moment in tensors.items():
            _, place, name = key.split("/")
            optimizer["state"].setdefault(int(place), {})[name] = moment
        self._optimizer.load_state_dict(optimizer)
        logger.info("Resuming the fit at %.0f%%.", 100 * self.progress)


def _share(hits: Tensor) -> float:
    return float(hits.float().mean())


def _windows(shards: list[Shard]) -> list[list[Shard]]:
    starts = itertools.accumulate((shard.tokens for shard in shards), initial=0)
    groups = itertools.groupby(zip(shards, starts, strict=False), key=lambda pair: pair[1] // _WINDOW_TOKENS)
    return [[shard for shard, _ in group] for _, group in groups]
