"""`forerun train`, which is one round of learning with no requests: the target teaches, and a head is fitted."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from forerun.chat.template import ChatTemplate
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.config import EngineConfig
from forerun.drafters.head.folder import Head, heads_folder, write_head
from forerun.drafters.head.model import head_spec
from forerun.errors import ForerunError
from forerun.runtime.cache import Cache
from forerun.runtime.runner import Runner
from forerun.runtime.spec import read_spec
from forerun.step import CacheSizes
from forerun.training.dataset import Dataset
from forerun.training.exits import choose_exit, measure_costs
from forerun.training.fit import Fit
from forerun.training.folders import ROUNDS, WORK, check_folder, claim, dataset_folder, is_disk_full
from forerun.training.frozen_target import FrozenTarget
from forerun.training.generator import TEXT_TOKENS, DataGenerator, load_generator, teach
from forerun.training.prompts import Prompt, SyntheticPrompts, is_users, user_prompts
from forerun.training.settings import TrainingSettings
from forerun.training.split import split_of
from forerun.training.torch_head import Acceptance

logger = logging.getLogger("forerun.training")

Progress = Callable[[str, float], None]
"""Hears what is being done, and the share of it that is."""

_TEACHING_SHARE = 0.75  # of the time
_SCORINGS = 4
_TRIAL_EPOCHS = 2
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
        examples = dataset_folder(folder, private=has_users or bool(settings.samples))
        if examples != folder / WORK:
            logger.info("The tokens of your data are kept in %s, which only you can read.", examples)
        dataset = Dataset(examples, identity, spec.taps)
        if dataset.shards:
            logger.info("Resuming from the %s tokens in %s.", f"{dataset.tokens:,}", examples)
        known = dataset.numbers
        threads = config.threads or torch.get_num_threads()
        prompts = (numbered for numbered in prompts if numbered[0] not in known)
        generator = load_generator(
            config, checkpoint, tokenizer, settings.teacher_quantization, prompts, spec.taps, length
        )
        _teach(generator, dataset, settings, progress)
        runner = Runner(
            generator.model, Cache(generator.model.ops, target, CacheSizes(0), config.dtype_for(target.dtype))
        )
        frozen = FrozenTarget.of(generator.model)
        del generator
        torch.set_num_threads(threads)  # the C++ core had taken them

        seconds = 60 * settings.minutes
        seconds = max(seconds - dataset.seconds, (1 - _TEACHING_SHARE) * seconds)
        split = split_of(dataset)
        fit = Fit(spec, frozen, split, settings.epochs, seconds, examples / "fit.safetensors")
        acceptance, head = _fit(fit, progress), fit.trainable.head()
        notes = {"tokens": dataset.tokens, "steps": fit.steps, "seconds": round(dataset.seconds + fit.seconds)}
        (folder / WORK / ROUNDS).unlink(missing_ok=True)  # they were another head's
        write_head(folder, head, checkpoint, notes | {"held_out": acceptance._asdict()})
        del fit

        def try_exit(start: Head) -> tuple[Head, Acceptance]:
            trial = Fit(start, frozen, split, _TRIAL_EPOCHS, _TRIAL_SHARE * 60 * settings.minutes, None)
            for _ in trial.run():
                progress(f"Trying an exit after layer {start.spec.exit_layer}", trial.progress)
            return trial.trainable.head(), trial.acceptance()

        if settings.exit_layer is None:
            best, acceptance = choose_exit(head, acceptance, measure_costs(head, runner), target, try_exit)
            if best is not head:
                write_head(folder, best, checkpoint, notes | {"held_out": acceptance._asdict()})
    return folder


def _prompts(own: dict[int, Prompt], seeds: SyntheticPrompts) -> Iterator[tuple[int, Prompt]]:
    yield from own.items()
    if own:
        logger.info("The data is used up, so the target goes on with requests of its own.")
    yield from ((number, seeds(number)) for number in itertools.count())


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


def _teach(generator: DataGenerator, dataset: Dataset, settings: TrainingSettings, progress: Progress) -> None:
    def is_enough(tokens: int, seconds: float) -> bool:
        share = seconds / (60 * settings.minutes * _TEACHING_SHARE)
        share = max(share, tokens / settings.tokens if settings.tokens else 0)
        progress(f"The target has scored {tokens:,} tokens", min(share, 1))
        return share >= 1

    teach(generator, dataset, is_enough)


def _fit(fit: Fit, progress: Progress) -> Acceptance:
    def score() -> Acceptance:
        acceptance = fit.acceptance()
        logger.info("Fitted %3.0f%%. %s", 100 * fit.progress, acceptance)
        return acceptance

    acceptance, scored = score(), int(fit.progress * _SCORINGS)
    for _ in fit.run():
        progress("Fitting the head", fit.progress)
        if int(fit.progress * _SCORINGS) > scored:
            acceptance, scored = score(), int(fit.progress * _SCORINGS)
    return acceptance
