"""EarlyStopping of examples and fitting, each of which may give a better head.

There are two heads. The general one learns only from the target's own text, so it may go to the cache. The private
one is the general one fitted further to users' requests, and nothing is ever copied from it to the other.
"""

import logging
import math
import random
from collections.abc import Callable
from pathlib import Path

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.checkpoints.source import CONFIG
from forerun.drafters.head.folder import Head, cached_head, heads_folder, read_head, write_head
from forerun.drafters.head.network import HeadSpec
from forerun.errors import ModelError
from forerun.ops.cpu.threads import available_threads
from forerun.ops.torch_threads import set_own_torch_threads
from forerun.runtime.model import Model
from forerun.training.dataset import Dataset, Example
from forerun.training.early_stopping import EarlyStopping
from forerun.training.fit import Fit, TooFewTokens
from forerun.training.folders import REQUESTS, ROUNDS, WORK, dataset_folder
from forerun.training.frozen_target import FrozenTarget
from forerun.training.generator import DataGenerator, teach
from forerun.training.memory import Shares, give_back, row_bytes
from forerun.training.pausing import IdleClock
from forerun.training.requests import RequestExamples
from forerun.training.split import Split, examples_of, held_out_of, split_of
from forerun.training.torch_head import Acceptance, TorchHead

logger = logging.getLogger("forerun.training")

_OWN_EPOCHS = 3
_PRIVATE_EPOCHS = 4
_REPLAY_SHARE = 0.3  # of the requests' tokens, how many of the target's own go with them, against forgetting
_OWN_JUDGED = 512  # held-out tokens of the target's own that judge a private head too
_DISK_BYTES = 4e9  # for the target's own text
_WAIT = 0.25  # seconds between looks for new requests


def general_folder(target: Checkpoint) -> Path:
    return heads_folder() / fingerprint(target)


class OnlineTrainer:
    def __init__(
        self,
        target: Model,
        spec: HeadSpec,
        checkpoint: Checkpoint,
        shares: Shares,
        requests: RequestExamples,
        private_folder: Path | None,
        new_generator: Callable[[Dataset], DataGenerator],
        swap: Callable[[Head, Acceptance | None], None],
        idle: IdleClock,
        threads: int | None = None,
    ) -> None:
        """It goes on from what is in the cache and in `private_folder`. The caller has claimed both."""
        self._target, self._checkpoint, self._spec = target, checkpoint, spec
        self._shares, self._requests, self._private_folder = shares, requests, private_folder
        self._new_generator, self._swap, self._idle = new_generator, swap, idle
        self._threads = min(torch.get_num_threads(), threads or available_threads())
        self._folder = general_folder(checkpoint)
        self.dataset = Dataset(dataset_folder(self._folder), fingerprint(checkpoint), self._spec.taps, idle.pause)
        self._general, self._private = self._read(cached_head(checkpoint)), self._read(private_folder, private=True)
        self._rounds_path = self._folder / WORK / ROUNDS
        if not self._general:
            self._own_rounds = EarlyStopping()
        elif self._rounds_path.exists():
            self._own_rounds = EarlyStopping.read(self._rounds_path)
        else:  # `forerun train` made it
            self._own_rounds = EarlyStopping(self.dataset.tokens)
        requests.restore()
        self._private_rounds = EarlyStopping(requests.tokens if self._private else 0)
        self._fitted_mark = 0 if self._private else -requests.tokens  # `requests.taken` at the last private fit
        self._own_turn_ends = 0.0
        self.own_tokens = self.dataset.tokens
        """Of the target's own text, with those that are not yet in a shard."""
        if self._private:
            swap(self._private, None)

    def run(self, report: Callable[[], None], awaits_requests: bool = True) -> None:
        """Until neither head improves any more. `report` is called whenever the counts of tokens may have changed."""
        said = False
        while not (self._own_is_done and (self._private_rounds.converged or not awaits_requests)):
            self._requests.score(self._target)
            report()
            if self._private_is_due():
                self._fit_private(counts=True)
            elif self._own_is_done:
                if not said:
                    logger.info("The head has converged on the model's own text. It goes on to learn from requests.")
                said = True
                self._idle.pause(_WAIT)
                continue
            elif self.dataset.tokens < self._own_goal:
                self._write(report)
            elif self._fit_general() and self._private:
                self._give_back()
                self._fit_private(counts=False)
            self._give_back()

    def _give_back(self) -> None:
        self._idle.pause()
        give_back()
        self._idle.pause()

    @property
    def _own_goal(self) -> int:
        return min(self._own_rounds.tokens + self._own_rounds.wanted, self._most_own_tokens)

    @property
    def _most_own_tokens(self) -> int:
        return int(_DISK_BYTES / row_bytes(self._spec))

    @property
    def _own_is_done(self) -> bool:
        return self._own_rounds.converged or self._own_rounds.tokens >= self._most_own_tokens

    def _private_is_due(self) -> bool:
        """However many requests come, the general head gets half of the time until it is done."""
        its_turn = self._own_is_done or self._idle.clock() >= self._own_turn_ends
        is_enough = self._requests.taken - self._fitted_mark >= self._private_rounds.wanted
        return its_turn and is_enough and not self._private_rounds.converged

    def _write(self, report: Callable[[], None]) -> None:
        def is_enough(tokens: int, seconds: float) -> bool:
            self.own_tokens = tokens
            self._requests.score(self._target)
            report()
            return tokens >= self._own_goal or self._private_is_due()

        teach(self._new_generator(self.dataset), self.dataset, is_enough, self._idle.clock)

    def _fit_general(self) -> bool:
        state = self._folder / WORK / "round.safetensors"
        split = split_of(self.dataset, self._shares.window_tokens)
        head, acceptance, gain = self._fit("of the model's own text", split, _OWN_EPOCHS, self._general, state)
        if head:
            self._general = head
            if not self._private:
                self._swap(head, acceptance)
            write_head(self._folder, head, self._checkpoint, _notes(split, acceptance))
        self._own_rounds.tokens = split.tokens
        self._own_rounds.record(gain, acceptance.tokens)
        self._own_rounds.save(self._rounds_path)
        state.unlink(missing_ok=True)
        return head is not None

    def _fit_private(self, counts: bool) -> None:
        """Unless it `counts`, the cause is a new general head, and the gain says nothing of the requests."""
        began, requests, rounds = self._idle.clock(), self._requests, self._private_rounds
        requests.save()
        examples = requests.part(held_out=False)
        examples += self._replay(min(int(_REPLAY_SHARE * requests.tokens), self._shares.window_tokens))
        held_out = held_out_of(self.dataset, _OWN_JUDGED) + requests.part(held_out=True)
        split = Split(sum(len(example.hidden) for example in examples), [lambda: examples], held_out)
        baseline = self._private or self._general
        head, acceptance, gain = self._fit("with those of requests", split, _PRIVATE_EPOCHS, baseline, None)
        if head:
            self._private = head
            self._swap(head, acceptance)
            if self._private_folder:
                notes = _notes(split, acceptance) | {REQUESTS: True}
                write_head(self._private_folder, head, self._checkpoint, notes)
        rounds.tokens, self._fitted_mark = requests.tokens, requests.taken
        if counts:
            rounds.record(gain, acceptance.tokens)
            self._own_turn_ends = 2 * self._idle.clock() - began

    def _fit(
        self, source: str, split: Split, epochs: int, baseline: Head | None, state: Path | None
    ) -> tuple[Head | None, Acceptance, float]:
        """Goes on from the general head. Returns the result if it beats `baseline`, its acceptance and its lead."""
        pause = self._idle.pause
        set_own_torch_threads(self._threads)  # the C++ core had taken them
        frozen = FrozenTarget.of(self._target, pause)
        try:
            fit = Fit(self._general or self._spec, frozen, split, epochs, math.inf, state, pause)
        except TooFewTokens:
            return None, Acceptance(0, 0, 0, 0), 0.0
        for _ in fit.run():
            pass
        acceptance = fit.acceptance()
        gain = acceptance.score - (TorchHead(baseline, frozen, pause).acceptance(fit.held_out).score if baseline else 0)
        pause()
        verdict = "That is the best so far." if gain > 0 else "That is no better, so the last head stays."
        logger.info("Fitted a head to %s tokens %s. %s %s", f"{split.tokens:,}", source, acceptance, verdict)
        return fit.trainable.head() if gain > 0 else None, acceptance, gain

    def _replay(self, tokens: int) -> list[Example]:
        shards = random.Random(self._requests.taken).sample(self.dataset.shards, len(self.dataset.shards))
        examples = []
        for example in examples_of(self.dataset, shards, held_out=False):
            if (tokens := tokens - len(example.hidden)) < 0:
                break
            examples.append(example)
        return examples

    def _read(self, folder: Path | None, private: bool = False) -> Head | None:
        if folder is None or not (folder / CONFIG).is_file():
            return None
        head = read_head(Checkpoint.open(folder), self._checkpoint, self._target.spec)
        if private and head.spec.exit_layer != self._spec.exit_layer:
            logger.info("The general head has another exit now, so the head in %s is fitted anew.", folder)
            return None
        if head.spec != self._spec:
            raise ModelError(f"The head in {folder} has other sizes or another exit than the one in use. Move it away.")
        return head


def _notes(split: Split, acceptance: Acceptance) -> dict[str, object]:
    return {"tokens": split.tokens, "held_out": acceptance._asdict()}
