"""Training from end to end: the target teaches, the head is fitted, and its folder is written."""

import errno
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from forerun.chat.template import ChatTemplate
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.checkpoints.source import CONFIG
from forerun.config import EngineConfig
from forerun.config.model_fields import Fields, read_json
from forerun.drafters.head.folder import heads_folder, is_head, write_head
from forerun.drafters.head.network import HeadSpec
from forerun.errors import ForerunError, InputError
from forerun.runtime.spec import ModelSpec, read_spec
from forerun.training.corpus import Corpus, Lesson
from forerun.training.fit import Acceptance, Fit
from forerun.training.scripts import Script, Seeds, user_scripts
from forerun.training.settings import TrainingSettings
from forerun.training.student import Tables
from forerun.training.teacher import Teacher, load_teacher

logger = logging.getLogger("forerun.training")

Progress = Callable[[str, float], None]
"""Hears what is being done, and the share of it that is."""

WORK = "training"
"""The folder, inside a head's, with what only more training needs."""

_TEACHING_SHARE = 0.75  # of the time
_TEXT_TOKENS = 1024
_SHARD_TOKENS = 2048
_SCORINGS = 4


def head_spec(target: ModelSpec) -> HeadSpec:
    return HeadSpec(
        hidden_size=target.hidden_size,
        taps=tuple(sorted({max(2 * target.layers // 3, 1), target.layers})),
        width=min(target.hidden_size, max(512, target.hidden_size // 4)),
        blocks=2,
        vocabulary=min(target.vocab_size, max(12288, target.vocab_size // 8)),
    )


def train(config: EngineConfig, settings: TrainingSettings, progress: Progress = lambda *_: None) -> Path:
    """Returns the head's folder. A head that is already there stays usable until the new one replaces it."""
    checkpoint = Checkpoint.of(config)
    target = read_spec(checkpoint)
    spec = head_spec(target)
    tokenizer = checkpoint.load_tokenizer(config.chat_template)
    template = ChatTemplate(tokenizer, config.allow_control_tokens)
    length = min(target.context, _TEXT_TOKENS)
    scripts = _scripts(user_scripts(settings.samples, template, length), Seeds(template))
    identity = fingerprint(checkpoint)
    if settings.output:
        _check_output(settings.output, identity)
    folder = settings.output or heads_folder() / identity
    with _explaining_a_full_disk(folder), _claim(folder):
        corpus = Corpus(folder / WORK, identity, spec.taps)
        if corpus.shards:
            logger.info("Resuming from the %s tokens in %s.", f"{corpus.tokens:,}", folder / WORK)
        known = {number for shard in corpus.shards for number in shard.numbers}
        threads = torch.get_num_threads()
        scripts = (numbered for numbered in scripts if numbered[0] not in known)
        teacher = load_teacher(config, checkpoint, tokenizer, settings.teacher_quantization, scripts, spec.taps, length)
        _teach(teacher, corpus, settings, progress)
        tables = Tables.of(teacher.model)
        del teacher
        torch.set_num_threads(threads)  # the C++ core had taken them

        seconds = 60 * settings.minutes
        seconds = max(seconds - corpus.seconds, (1 - _TEACHING_SHARE) * seconds)
        fit = Fit(spec, tables, corpus, settings.epochs, seconds, folder / WORK / "fit.safetensors")
        acceptance = _fit(fit, progress)
        notes = {"tokens": corpus.tokens, "steps": fit.steps, "seconds": round(corpus.seconds + fit.seconds)}
        write_head(folder, fit.student.head(), checkpoint, notes | {"held_out": acceptance._asdict()})
    return folder


def _scripts(own: dict[int, Script], seeds: Seeds) -> Iterator[tuple[int, Script]]:
    yield from own.items()
    if own:
        logger.info("The data is used up, so the target goes on with requests of its own.")
    yield from ((number, seeds(number)) for number in itertools.count())


def _check_output(folder: Path, identity: str) -> None:
    """A head's files have a model's names, so only a folder that is new, or this target's head's, may be written."""
    if (folder / CONFIG).is_file():
        config = read_json(folder / CONFIG)
        if not is_head(config) or Fields(config, str(folder / CONFIG)).section("target").get("fingerprint") != identity:
            raise InputError(f"{folder} holds a model, or the head of another. Give a new folder as --output.")
    elif folder.is_file() or (folder.is_dir() and any(folder.iterdir()) and not (folder / WORK / "lock").exists()):
        raise InputError(f"{folder} is not an empty folder. Give a new one as --output.")


@contextmanager
def _explaining_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ForerunError(
            f"The disk that holds {folder} is full. Free some space and run again: what was saved is kept. "
            "--tokens limits the space that training takes."
        ) from error


@contextmanager
def _claim(folder: Path) -> Iterator[None]:
    (folder / WORK).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / WORK / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another `forerun train` is writing {folder}. Wait for it to end.") from None
    with lock:
        yield


def _teach(teacher: Teacher, corpus: Corpus, settings: TrainingSettings, progress: Progress) -> None:
    earlier_tokens, earlier_seconds = corpus.tokens, corpus.seconds
    began = saved = time.monotonic()
    lessons: list[Lesson] = []
    try:
        while True:
            tokens, now = earlier_tokens + teacher.tokens, time.monotonic()
            share = (earlier_seconds + now - began) / (60 * settings.minutes * _TEACHING_SHARE)
            share = max(share, tokens / settings.tokens if settings.tokens else 0)
            progress(f"The target has scored {tokens:,} tokens", min(share, 1))
            if share >= 1:
                return
            lessons += teacher.step()
            if sum(len(lesson.hidden) for lesson in lessons) >= _SHARD_TOKENS:
                full, lessons, now = lessons, [], time.monotonic()
                corpus.add(full, now - saved)
                saved = now
    finally:  # Ctrl-C, too, keeps the texts that were being written.
        if lessons := lessons + teacher.unfinished():
            corpus.add(lessons, time.monotonic() - saved)


def _fit(fit: Fit, progress: Progress) -> Acceptance:
    def score() -> Acceptance:
        acceptance = fit.acceptance()
        logger.info(
            "Fitted %3.0f%%. On %s held-out tokens the first guess is right for %.1f%%, one of three for %.1f%%, "
            "and the first at the next level for %.1f%%.",
            100 * fit.progress,
            f"{acceptance.tokens:,}",
            *(100 * share for share in acceptance[:3]),
        )
        return acceptance

    acceptance, scored = score(), int(fit.progress * _SCORINGS)
    for _ in fit.run():
        progress("Fitting the head", fit.progress)
        if int(fit.progress * _SCORINGS) > scored:
            acceptance, scored = score(), int(fit.progress * _SCORINGS)
    return acceptance
