"""Learning in rounds while an engine is idle. Each round adds data, fits a head, and keeps it if it scores better.

There are two heads. The general one learns only from the target's own text, so it may go to the cache. The private
one is the general one fitted further to users' requests, and nothing is ever copied from it to the other.
"""

import logging
import random
from collections.abc import Callable
from pathlib import Path

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.source import CONFIG
from forerun.drafters.head.folder import Head, cached_head, read_head
from forerun.drafters.head.network import HeadSpec
from forerun.errors import ModelError
from forerun.training.dataset import Example
from forerun.training.early_stopping import EarlyStopping
from forerun.training.fit import TooFewTokens
from forerun.training.folders import ROUNDS, WORK
from forerun.training.generator import DataGenerator
from forerun.training.memory import Shares, give_back, row_bytes
from forerun.training.requests import RequestExamples
from forerun.training.split import Split, examples_of, held_out_of, split_of
from forerun.training.torch_head import Acceptance
from forerun.training.trainer import Fitted, Trainer

logger = logging.getLogger("forerun.training")

_OWN_EPOCHS = 3  # fewer than `forerun train` makes, since each round goes on from the last one's head
_PRIVATE_EPOCHS = 4
_REPLAY_SHARE = 0.3  # of the requests' tokens, how many of the target's own go with them, against forgetting
_OWN_JUDGED = 512  # held-out tokens of the target's own that score a private head too
_DISK_BYTES = 4e9  # for the target's own text
_WAIT = 0.25  # seconds between looks for new requests


class OnlineTraining:
    """Decides what the trainer does next: generate text, fit the general head, or fit the private one."""

    def __init__(
        self,
        trainer: Trainer,
        spec: HeadSpec,
        shares: Shares,
        requests: RequestExamples,
        general_folder: Path,
        private_folder: Path | None,
        new_generator: Callable[[], DataGenerator],
        swap: Callable[[Head, Acceptance | None], None],
        report: Callable[[int], None],
    ) -> None:
        """It goes on from what is in the two folders, which the caller has claimed.

        `swap` puts a head to use. `report` hears how many tokens of its own text the target has scored.
        """
        self._trainer, self._dataset, self._pause = trainer, trainer.dataset, trainer.pause
        self._spec, self._shares, self._requests, self._private_folder = spec, shares, requests, private_folder
        self._new_generator, self._swap, self._report = new_generator, swap, report
        self._folder = general_folder
        self._general = self._pause.during(lambda: self._read(cached_head(trainer.checkpoint)))
        self._private = self._pause.during(lambda: self._read(private_folder, private=True))
        self._rounds_path = self._folder / WORK / ROUNDS
        if not self._general:
            self._own_rounds = EarlyStopping()
        elif self._rounds_path.exists():
            self._own_rounds = EarlyStopping.read(self._rounds_path)
        else:  # `forerun train` made it
            self._own_rounds = EarlyStopping(self._dataset.tokens)
        self._private_rounds = EarlyStopping(requests.tokens if self._private else 0)
        self._fitted_mark = 0 if self._private else -requests.tokens  # `requests.taken` at the last private fit
        self._own_turn_ends = 0.0
        if self._private:
            swap(self._private, None)

    def run(self, awaits_requests: bool) -> None:
        """Until neither head improves any more."""
        said = False
        while not (self._own_is_done and (self._private_rounds.converged or not awaits_requests)):
            self._catch_up(self._dataset.tokens)
            if self._private_is_due():
                self._fit_private(counts=True)
            elif self._own_is_done:
                if not said:
                    logger.info("The head has converged on the model's own text. It goes on to learn from requests.")
                said = True
                self._pause(_WAIT)
                continue
            elif self._dataset.tokens < self._own_goal:
                self._trainer.generate(self._new_generator(), self._has_generated_enough)
            elif self._fit_general() and self._private:
                self._give_back()
                self._fit_private(counts=False)
            self._give_back()

    @property
    def _own_goal(self) -> int:
        """How many tokens of the target's own text the next fit of the general head waits for."""
        return min(self._own_rounds.tokens + self._own_rounds.wanted, self._most_own_tokens)

    @property
    def _most_own_tokens(self) -> int:
        return int(_DISK_BYTES / row_bytes(self._spec))

    @property
    def _own_is_done(self) -> bool:
        return self._own_rounds.converged or self._own_rounds.tokens >= self._most_own_tokens

    def _private_is_due(self) -> bool:
        """However many requests come, the general head gets half of the time until it is done."""
        its_turn = self._own_is_done or self._pause.clock() >= self._own_turn_ends
        is_enough = self._requests.taken - self._fitted_mark >= self._private_rounds.wanted
        return its_turn and is_enough and not self._private_rounds.converged

    def _catch_up(self, own_tokens: int) -> None:
        self._requests.score(self._trainer.target, self._pause)
        self._report(own_tokens)

    def _has_generated_enough(self, tokens: int, seconds: float) -> bool:
        self._catch_up(tokens)
        return tokens >= self._own_goal or self._private_is_due()

    def _give_back(self) -> None:
        self._pause()
        give_back(self._trainer.target.ops.platform, self._pause)

    def _fit_general(self) -> bool:
        """Returns whether there is a better general head."""
        state, rounds = self._folder / WORK / "round.safetensors", self._own_rounds
        split = split_of(self._dataset, self._shares.window_tokens)
        better = self._fit("of the model's own text", split, _OWN_EPOCHS, self._general, state, rounds)
        if better:
            self._general = better.head
            self._trainer.save(self._folder, better)
            if not self._private:
                self._swap(better.head, better.acceptance)
        rounds.tokens = split.tokens
        self._pause.during(lambda: rounds.save(self._rounds_path))
        self._pause.during(lambda: state.unlink(missing_ok=True))
        return better is not None

    def _fit_private(self, counts: bool) -> None:
        """`counts` is false for the refit after a new general head, whose gain early stopping must not count."""
        began, requests, rounds = self._pause.clock(), self._requests, self._private_rounds
        requests.save()
        examples = requests.part(held_out=False)
        examples += self._replayed(min(int(_REPLAY_SHARE * requests.tokens), self._shares.window_tokens))
        held_out = held_out_of(self._dataset, _OWN_JUDGED) + requests.part(held_out=True)
        split = Split(sum(len(example.hidden) for example in examples), [lambda: examples], held_out)
        baseline = self._private or self._general
        better = self._fit("with those of requests", split, _PRIVATE_EPOCHS, baseline, None, rounds if counts else None)
        if better:
            self._private = better.head
            if self._private_folder:
                self._trainer.save(self._private_folder, better, requests=True)
            self._swap(better.head, better.acceptance)
        rounds.tokens, self._fitted_mark = requests.tokens, requests.taken
        if counts:
            self._own_turn_ends = 2 * self._pause.clock() - began

    def _fit(
        self,
        source: str,
        split: Split,
        epochs: int,
        baseline: Head | None,
        state: Path | None,
        rounds: EarlyStopping | None,
    ) -> Fitted | None:
        """Goes on from the general head, and tells `rounds` the gain. Returns the result if it beats `baseline`."""
        try:
            fitted = self._trainer.fit(self._general or self._spec, split, epochs, state=state, baseline=baseline)
        except TooFewTokens:
            return None
        if rounds:
            rounds.record(fitted.gain, fitted.acceptance.tokens)
        verdict = "That is the best so far." if fitted.gain > 0 else "That is no better, so the last head stays."
        logger.info("Fitted a head to %s tokens %s. %s %s", f"{split.tokens:,}", source, fitted.acceptance, verdict)
        return fitted if fitted.gain > 0 else None

    def _replayed(self, tokens: int) -> list[Example]:
        """Up to this many tokens of the target's own text, from shards drawn at random."""
        shards = random.Random(self._requests.taken).sample(self._dataset.shards, len(self._dataset.shards))
        examples = []
        for example in examples_of(self._dataset, shards, held_out=False):
            if (tokens := tokens - len(example.hidden)) < 0:
                break
            examples.append(example)
        return examples

    def _read(self, folder: Path | None, private: bool = False) -> Head | None:
        if folder is None or not (folder / CONFIG).is_file():
            return None
        head = read_head(Checkpoint.open(folder), self._trainer.checkpoint, self._trainer.target.spec)
        if private and head.spec.exit_layer != self._spec.exit_layer:
            logger.info("The general head has another exit now, so the head in %s is fitted anew.", folder)
            return None
        if head.spec != self._spec:
            raise ModelError(f"The head in {folder} has other sizes or another exit than the one in use. Move it away.")
        return head
