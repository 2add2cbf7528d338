"""`forerun train`, which runs the trainer for one round: the target generates data, and a new head is fitted."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from forerun.chat.template import ChatTemplate
from forerun.checkpoints.cache.folder import heads_folder
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.config import EngineConfig
from forerun.drafters.head.folder import Head
from forerun.drafters.head.model import head_spec
from forerun.errors import ForerunError
from forerun.runtime.spec import read_spec
from forerun.training.dataset import Dataset
from forerun.training.exits import choose_exit, measure_costs
from forerun.training.fit import Fit
from forerun.training.folders import ROUNDS, WORK, check_folder, claim, dataset_folder, is_disk_full
from forerun.training.generator import TEXT_TOKENS, load_generator
from forerun.training.prompts import Prompt, SyntheticPrompts, is_users, user_prompts
from forerun.training.settings import TrainingSettings
from forerun.training.split import split_of
from forerun.training.trainer import Fitted, Trainer, fitting_threads

logger = logging.getLogger("forerun.training")

Progress = Callable[[str, float], None]
"""Hears what is being done, and the share of it that is."""

_GENERATING_SHARE = 0.75  # of the time
_SCORINGS = 4  # how often a fit's acceptance is logged on its way
_TRIAL_EPOCHS = 2  # for each exit that is tried
_TRIAL_SHARE = 0.05  # of the time, the most that is added for each exit that is tried


def train(config: EngineConfig, settings: TrainingSettings, progress: Progress = lambda *_: None) -> Path:
    """Returns the head's folder. A head that is already there stays usable until the new one replaces it."""
    checkpoint = Checkpoint.of(config)
    target = read_spec(checkpoint)
    spec = head_spec(target, settings.exit_layer or 0)
    tokenizer = checkpoint.load_tokenizer(config.chat_template)
    template = ChatTemplate.configured(tokenizer, config)
    length = min(target.context, TEXT_TOKENS)
    prompts = _prompts(user_prompts(settings.samples, template, length), SyntheticPrompts(template))
    identity = fingerprint(checkpoint)
    if settings.output:
        check_folder(settings.output, identity, "--output")
    folder = settings.output or heads_folder() / identity
    with _explaining_a_full_disk(folder), claim(folder):
        # An earlier release kept the user's examples in the head's folder.
        has_users = any(map(is_users, Dataset(folder / WORK, identity, spec.taps).numbers))
        data = dataset_folder(folder, private=has_users or bool(settings.samples))
        if data != folder / WORK:
            logger.info("The tokens of your data are kept in %s, which only you can read.", data)
        dataset = Dataset(data, identity, spec.taps)
        if dataset.shards:
            logger.info("Resuming from the %s tokens in %s.", f"{dataset.tokens:,}", data)
        known = dataset.numbers
        prompts = (numbered for numbered in prompts if numbered[0] not in known)
        quantization = settings.teacher_quantization
        generator = load_generator(config, checkpoint, tokenizer, quantization, prompts, spec.taps, length)
        trainer = Trainer(generator.model, checkpoint, dataset, fitting_threads(config))
        allowed = 60 * settings.minutes

        def is_enough(tokens: int, seconds: float) -> bool:
            share = max(seconds / (allowed * _GENERATING_SHARE), tokens / (settings.tokens or math.inf))
            progress(f"The target has scored {tokens:,} tokens", min(share, 1))
            return share >= 1

        trainer.generate(generator, is_enough)

        split, left = split_of(dataset), max(allowed - dataset.seconds, (1 - _GENERATING_SHARE) * allowed)
        fitted = trainer.fit(spec, split, settings.epochs, left, data / "fit.safetensors", watch=_reporter(progress))
        logger.info("Fitted 100%%. %s", fitted.acceptance)
        notes = {"steps": fitted.steps, "seconds": round(dataset.seconds + fitted.seconds)}
        (folder / WORK / ROUNDS).unlink(missing_ok=True)  # they were another head's
        trainer.save(folder, fitted, **notes)

        def try_exit(start: Head) -> Fitted:
            doing = f"Trying an exit after layer {start.spec.exit_layer}"
            seconds = _TRIAL_SHARE * allowed
            return trainer.fit(start, split, _TRIAL_EPOCHS, seconds, watch=lambda fit: progress(doing, fit.progress))

        if settings.exit_layer is None:
            costs = measure_costs(fitted.head, trainer.target, config.dtype_for(target.dtype))
            if (best := choose_exit(fitted, costs, target, try_exit)) is not fitted:
                trainer.save(folder, best, **notes)
    return folder


def _prompts(own: dict[int, Prompt], synthetic: SyntheticPrompts) -> Iterator[tuple[int, Prompt]]:
    yield from own.items()
    if own:
        logger.info("The data is used up, so the target goes on with requests of its own.")
    yield from ((number, synthetic(number)) for number in itertools.count())


@contextmanager
def _explaining_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        written = Path(error.filename or folder).resolve()  # the examples from the user's data lie elsewhere
        where = folder if written.is_relative_to(folder.resolve()) else written.parent
        raise ForerunError(
            f"The disk that holds {where} is full. Free some space and run again: what was saved is kept. "
            "--tokens limits the space that training takes."
        ) from error


def _reporter(progress: Progress) -> Callable[[Fit], None]:
    """Shows a fit's progress, and logs its acceptance at the start of each of its `_SCORINGS` parts."""
    scored = {_SCORINGS}  # the trainer scores the end

    def report(fit: Fit) -> None:
        progress("Fitting the head", fit.progress)
        if (part := int(fit.progress * _SCORINGS)) not in scored:
            scored.add(part)
            logger.info("Fitted %3.0f%%. %s", 100 * fit.progress, fit.acceptance())

    return report
