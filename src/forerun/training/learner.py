"""Learning while serving: ties a course to a running engine, and keeps its failures from the requests."""

import itertools
import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from forerun.chat.template import ChatTemplate
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.config import EngineConfig
from forerun.drafters.head.drafter import HeadDrafter
from forerun.drafters.head.folder import Head, heads_folder
from forerun.drafters.head.model import HeadModel, head_spec
from forerun.drafters.spec import storage_for
from forerun.engine.idle import LearningStats, Pause, Stopped
from forerun.errors import ForerunError, InputError
from forerun.speculation.guard import guarded
from forerun.text.tokenizer import Tokenizer
from forerun.training.dataset import Dataset
from forerun.training.folders import REQUESTS, check_folder, claim, is_disk_full, keep_private
from forerun.training.generator import DataGenerator, generator_beside
from forerun.training.memory import divide, give_back
from forerun.training.online import OnlineTrainer, general_folder
from forerun.training.pausing import IdleClock, PausingModel
from forerun.training.prompts import SyntheticPrompts
from forerun.training.recorder import Recorder
from forerun.training.requests import RequestExamples
from forerun.training.torch_head import Acceptance
from forerun.worker import Worker

logger = logging.getLogger("forerun.training")


class Learner:
    """Making it refuses a `learn_dir` that cannot be used. Any later failure ends learning with one warning."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, checkpoint: Checkpoint, worker: Worker) -> None:
        self.stats = LearningStats()
        self._config, self._tokenizer, self._checkpoint, self._worker = config, tokenizer, checkpoint, worker
        self._folder = Path(config.learn_dir).expanduser() if config.learn_dir else None
        self._from_requests = config.learn_from_requests is not False
        self._claims = ExitStack()
        if self._folder:
            self._claim(self._folder)
        model = worker.runner.model
        assert worker.policy
        (self._drafter,) = (each for each in worker.policy.drafters if isinstance(each, HeadDrafter))
        self._spec = head_spec(model.spec, self._drafter.early_exit.layers if self._drafter.early_exit else 0)
        self._requests: RequestExamples | None = None
        try:
            self._shares = divide(worker.info.learning_bytes, self._spec, model.spec, worker.runner.cache.dtype)
            folder = self._folder and self._folder / REQUESTS
            salted = config.learn_from_requests is True
            requests = RequestExamples(self._spec, self._shares.request_bytes, folder, fingerprint(checkpoint), salted)
        except ForerunError as error:
            self._warn(error)
        else:
            # The first optimizer imports much of PyTorch, which takes seconds and could not give way to a request.
            torch.optim.AdamW([torch.zeros(1)])
            self._requests = requests
            if self._from_requests:
                worker.observers = [*worker.observers, guarded(requests.recorder, on_failure=requests.recorder.fail)]

    def run(self, pause: Pause) -> None:
        try:
            with self._claims:
                if self._requests:
                    self._learn(self._requests, IdleClock(pause))
        except Stopped:
            pass
        except Exception as error:
            self._warn(error)
        finally:
            if self._requests:
                self._worker.observers = [each for each in self._worker.observers if not isinstance(each, Recorder)]
            del self._requests, self._worker, self._drafter
            give_back()
            self.stats = replace(self.stats, active=False)

    def _learn(self, requests: RequestExamples, idle: IdleClock) -> None:
        idle.pause()
        self._claims.enter_context(claim(general_folder(self._checkpoint)))
        target = PausingModel(self._worker.runner.model, idle.pause)
        seeds = SyntheticPrompts(ChatTemplate.configured(self._tokenizer, self._config))

        def new_generator(dataset: Dataset) -> DataGenerator:
            known = dataset.numbers
            prompts = ((number, seeds(number)) for number in itertools.count() if number not in known)
            return generator_beside(self._worker, target, self._shares, self._checkpoint, self._tokenizer, prompts)

        def report() -> None:
            self.stats = replace(self.stats, own_tokens=course.own_tokens, request_tokens=requests.taken)

        course = OnlineTrainer(
            target,
            self._spec,
            self._checkpoint,
            self._shares,
            requests,
            self._folder,
            new_generator,
            self._swap,
            idle,
            self._config.threads,
        )
        of_requests = f"What requests teach {f'goes to {self._folder}' if self._folder else 'stays in memory'}."
        logger.info(
            "Learning while idle, in up to %g GB. The model's own text goes to %s. %s",
            self._config.learning_bytes / 1e9,
            general_folder(self._checkpoint),
            of_requests if self._from_requests else "Nothing is learnt from requests; --learn-from-requests allows it.",
        )
        try:
            course.run(report, awaits_requests=self._from_requests)
        finally:
            requests.save()
        logger.info("The head has converged, so learning has ended.")

    def _swap(self, head: Head, acceptance: Acceptance | None) -> None:
        self._drafter.use(HeadModel(head, self._worker.runner.model, storage_for(self._config, "float16")))
        if acceptance:
            self.stats = replace(self.stats, swaps=self.stats.swaps + 1, first_guess=acceptance.first)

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
