"""Learning while serving: the engine's idle task, which runs the trainer and keeps its failures from the requests."""

import itertools
import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from forerun.chat.template import ChatTemplate
from forerun.checkpoints.cache.folder import heads_folder
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.config import EngineConfig
from forerun.drafters.head.drafter import HeadDrafter
from forerun.drafters.head.folder import Head
from forerun.drafters.head.model import head_spec
from forerun.engine.idle import LearningStats, Pause, Stopped
from forerun.errors import ForerunError, InputError
from forerun.runtime.cost import chain_saving
from forerun.speculation.guard import guarded
from forerun.text.tokenizer import Tokenizer
from forerun.training.dataset import Dataset
from forerun.training.folders import REQUESTS, check_folder, claim, dataset_folder, is_disk_full, keep_private
from forerun.training.generator import DataGenerator, generator_beside
from forerun.training.memory import divide, give_back
from forerun.training.online import OnlineTraining
from forerun.training.pausing import Pauser, PausingModel, ServingPauser
from forerun.training.prompts import SyntheticPrompts
from forerun.training.recorder import Recorder
from forerun.training.requests import RequestExamples
from forerun.training.torch_head import Acceptance
from forerun.training.trainer import Trainer, fitting_threads
from forerun.worker import Worker

logger = logging.getLogger("forerun.training")

_GOOD_ACCEPTANCE = 0.6  # about what a head has after an hour of learning
_LEAST_SAVING = 0.25  # of plain decoding's time. The head's own levels take a tenth, and lookup saves a tenth too.


class Learner:
    """The constructor refuses a `learn_dir` that cannot be used. Any later failure ends learning with one warning.

    It runs on the engine's thread. All that it changes in the worker is the recorder, and the head of the drafter.
    """

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, checkpoint: Checkpoint, worker: Worker) -> None:
        self.stats = LearningStats()
        self._config, self._tokenizer, self._checkpoint, self._worker = config, tokenizer, checkpoint, worker
        self._folder = Path(config.learn_dir).expanduser() if config.learn_dir else None
        self._claims = ExitStack()
        if self._folder:
            self._claim(self._folder)
        # The first optimizer imports much of PyTorch, which takes seconds and could not give way to a request.
        torch.optim.AdamW([torch.zeros(1)])

    def run(self, serve: Pause) -> None:
        """`serve` runs the engine until no request is left."""
        pause = ServingPauser(serve)
        try:
            with self._claims:
                if self._could_pay():
                    self._learn(pause)
        except Stopped:
            pass
        except Exception as error:
            self._warn(error)
        self._worker.observers = [each for each in self._worker.observers if not isinstance(each, Recorder)]
        give_back(self._worker.runner.model.ops.platform, pause)
        del self._worker
        self.stats = replace(self.stats, active=False)

    def _could_pay(self) -> bool:
        """Whether a good head would be worth its rows, even if it took no time itself. With experts it may not be."""
        cost = self._worker.policy.cost if self._worker.policy else None
        if cost is None or chain_saving(_GOOD_ACCEPTANCE, cost) >= _LEAST_SAVING * cost.rows(1):
            return True
        logger.warning(
            "Not learning, since no head could pay here: a pass that checks one guess takes %.1f plain passes.",
            cost.rows(2) / cost.rows(1),
        )
        return False

    def _learn(self, pause: Pauser) -> None:
        threads = fitting_threads(self._config)
        config, checkpoint, worker, model = self._config, self._checkpoint, self._worker, self._worker.runner.model
        (drafter,) = (each for each in worker.observers if isinstance(each, HeadDrafter))
        spec = head_spec(model.spec, drafter.spec.exit_layer)
        shares = divide(worker.info.learning_bytes, spec, model.spec, worker.runner.cache.dtype)
        requests = RequestExamples(spec, shares.request_bytes, salted=config.learn_from_requests is True)
        if from_requests := config.learn_from_requests is not False:
            worker.observers.append(guarded(requests.recorder, on_failure=requests.recorder.fail))
        target = PausingModel(model, pause)
        synthetic = pause.during(lambda: SyntheticPrompts(ChatTemplate.configured(self._tokenizer, config)))

        identity = pause.during(lambda: fingerprint(checkpoint))
        folder = heads_folder() / identity
        self._claims.enter_context(claim(folder))
        open_dataset = partial(Dataset, target=identity, taps=spec.taps, pause=pause)
        trainer = Trainer(target, checkpoint, open_dataset(dataset_folder(folder)), threads, pause)
        if self._folder:
            requests.keep_in(open_dataset(self._folder / REQUESTS))
            self._claims.callback(requests.save)

        def new_generator() -> DataGenerator:
            known = trainer.dataset.numbers
            prompts = ((number, synthetic(number)) for number in itertools.count() if number not in known)
            return generator_beside(target, worker.info, shares, checkpoint, self._tokenizer, prompts, spec.taps)

        def swap(head: Head, acceptance: Acceptance | None) -> None:
            drafter.use(head, pause)
            if acceptance:
                self.stats = replace(self.stats, swaps=self.stats.swaps + 1, first_guess=acceptance.first)

        def report(own_tokens: int) -> None:
            self.stats = replace(self.stats, own_tokens=own_tokens, request_tokens=requests.taken)

        training = OnlineTraining(trainer, spec, shares, requests, folder, self._folder, new_generator, swap, report)
        of_requests = f"What requests teach {f'goes to {self._folder}' if self._folder else 'stays in memory'}."
        logger.info(
            "Learning while idle, in up to %g GB. The model's own text goes to %s. %s",
            config.learning_bytes / 1e9,
            folder,
            of_requests if from_requests else "Nothing is learnt from requests; --learn-from-requests allows it.",
        )
        training.run(awaits_requests=from_requests)
        logger.info("The head has converged, so learning has ended.")

    def _claim(self, folder: Path) -> None:
        if folder.resolve().is_relative_to(heads_folder().resolve()):
            raise InputError(f"learn_dir is {folder}, but users' text must stay out of the cache. Name another folder.")
        try:
            check_folder(folder, fingerprint(self._checkpoint), "learn_dir")
            keep_private(folder)
            self._claims.enter_context(claim(folder))
            keep_private(folder / REQUESTS)
        except OSError as error:
            raise InputError(f"learn_dir is {folder}, which cannot be written: {error.strerror}.") from None

    def _warn(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, ForerunError) else f"{type(error).__name__}: {error}"
        if is_disk_full(error):
            cause = f"The disk is full ({error}). Free some space, and the next start goes on from what was saved."
        logger.warning("Learning has stopped, and serving goes on with the best head so far. %s", cause)
