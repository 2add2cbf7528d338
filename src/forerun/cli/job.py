"""The batch job: answers each row of a file, and can be stopped and run again at any time."""

import dataclasses
import hashlib
import json
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from forerun.cli import records
from forerun.cli.exits import ROWS_FAILED
from forerun.cli.journal import Journal, open_journal
from forerun.cli.loading import load
from forerun.cli.options import check_destination
from forerun.cli.terminal import notice, progress_bar
from forerun.config import EngineConfig, SamplingParams
from forerun.errors import GenerationError, InputError
from forerun.files import Row, read_prompts
from forerun.outputs import RequestOutput, Update

if TYPE_CHECKING:
    from forerun.llm import LLM

_SHAPES_THE_TEXT = ("revision", "chat_template", "dtype", "quantization")
"""Settings of the engine, beside the model, that a job may not change half way."""
_SPEED_ONLY = ("speculate", "prediction")
_ERRORS_SHOWN = 5
_SECONDS_BETWEEN_LOG_LINES = 60


def run_job(
    config: EngineConfig,
    params: SamplingParams,
    input: Path,
    output: Path,
    *,
    system: str | None,
    raw: bool,
    retry_failed: bool,
) -> None:
    """Give each row of `input` exactly one record in `output`."""
    rows = read_prompts(input)
    check_destination(output, input)
    settings = _settings(config, params) | {"system": system, "raw": raw}
    fingerprints = {str(row.id): _fingerprint(settings, row) for row in rows}
    with open_journal(output) as journal:
        journal.mend(forget=_failures_to_retry(journal, fingerprints, retry_failed, input, output))
        left = [row for row in rows if str(row.id) not in journal.outcomes]
        earlier = len(rows) - len(left)
        if earlier and left:
            notice(f"Resuming: {earlier} of {len(rows)} rows are already in {output}.")

        def save(row: Row, answer: RequestOutput | InputError) -> None:
            identity = {"id": row.id, "line": row.line, "fingerprint": fingerprints[str(row.id)]}
            if isinstance(answer, InputError):
                journal.append(records.failure(str(answer), **identity))
            else:
                journal.append(records.result(answer, **identity))

        try:
            if left:
                with load(config, raw) as llm:
                    _follow(_answers(llm, left, params, system, raw), save, input, earlier, len(rows))
        except KeyboardInterrupt:
            notice(f"{len(journal.outcomes)} of {len(rows)} rows are in {output}. The same command does the rest.")
            raise

    failed = sum(outcome.failed for outcome in journal.outcomes.values())
    truncated = sum(outcome.truncated for outcome in journal.outcomes.values())
    notice(
        f"{len(rows)} rows are in {output}: {len(rows) - failed - truncated} complete, {truncated} truncated, "
        f"{failed} failed" + (f"; {earlier} are from an earlier run." if earlier else ".")
    )
    if failed:
        notice("A failed row's record names the cause. Mend the row and rerun, or add --retry-failed.")
        raise typer.Exit(ROWS_FAILED)


def _settings(config: EngineConfig, params: SamplingParams) -> dict[str, Any]:
    """What decides the answers. Defaults are left out, so that a release with a new setting can resume an old job."""
    folder = Path(config.model)
    settings = {"model": str(folder.resolve()) if folder.is_dir() else config.model}
    unset = EngineConfig(model=config.model), SamplingParams()
    sampling = [field.name for field in dataclasses.fields(params) if field.name not in _SPEED_ONLY]
    for given, default, names in zip((config, params), unset, (_SHAPES_THE_TEXT, sampling), strict=True):
        settings |= {name: getattr(given, name) for name in names if getattr(given, name) != getattr(default, name)}
    return settings


def _fingerprint(settings: dict[str, Any], row: Row) -> str:
    request = {name: value for name, value in row.request.items() if name not in _SPEED_ONLY}
    return hashlib.sha256(json.dumps([settings, request], sort_keys=True).encode()).hexdigest()[:16]


def _failures_to_retry(
    journal: Journal, fingerprints: dict[str, str], retry_failed: bool, input: Path, output: Path
) -> set[str]:
    """Ids of the failed rows that have changed since, or of all. Refuses answers that belong to another job."""
    retry = set()
    for key, outcome in journal.outcomes.items():
        changed = fingerprints.get(key) != outcome.fingerprint
        if outcome.failed and (changed or retry_failed):
            retry.add(key)
        elif changed:
            cause = (
                "that row, the model or a setting has changed since"
                if key in fingerprints
                else f"{input} has no such row"
            )
            raise InputError(
                f"{output} holds an answer for the id {key}, but {cause}. So as not to mix two jobs, it is left as it "
                "is. Undo the change, remove that record, or name another --output."
            )
    return retry


def _answers(
    llm: "LLM", rows: Sequence[Row], defaults: SamplingParams, system: str | None, raw: bool
) -> Iterator[tuple[Row, RequestOutput | InputError]]:
    """Each row as it finishes. The engine holds only enough of them to keep its batch full."""
    engine = llm.engine
    waiting = deque(rows)
    finished: queue.SimpleQueue[tuple[Row, RequestOutput]] = queue.SimpleQueue()
    in_flight = 0

    def on_update(row: Row, output: RequestOutput, update: Update) -> None:
        output.add(update)
        if output.finished:
            finished.put((row, output))

    while waiting or in_flight:
        if waiting and in_flight < 2 * engine.config.max_num_seqs:
            row = waiting.popleft()
            try:
                params = row.params(defaults)
                tokens = llm.template.encode(row.conversation(system), raw)
                engine.submit(tokens, params, partial(on_update, row, RequestOutput.start(tokens, params.n)))
                in_flight += 1
            except InputError as error:
                yield row, error
            continue
        row, output = finished.get()
        if output.error is not None and engine.failure is not None:
            # No fault of this row, so it gets no record, and the next run takes it up.
            raise GenerationError(f"{output.error} The finished rows are kept, and the same command does the rest.")
        in_flight -= 1
        yield row, output


def _follow(
    answers: Iterator[tuple[Row, RequestOutput | InputError]],
    save: Callable[[Row, RequestOutput | InputError], None],
    input: Path,
    earlier: int,
    total: int,
) -> None:
    """Save each answer and show the progress: as a bar on a terminal, and otherwise as a line now and then."""
    started = logged = time.perf_counter()
    tokens = errors = 0
    speed = "Working"
    with progress_bar() as bar:
        task = bar.add_task(speed, total=total, completed=earlier)
        for done, (row, answer) in enumerate(answers, earlier + 1):
            save(row, answer)
            error = answer if isinstance(answer, InputError) else answer.error
            if error is not None and (errors := errors + 1) <= _ERRORS_SHOWN:
                notice(f"{input}, line {row.line}: {error}", style="yellow")
            if isinstance(answer, RequestOutput):
                tokens += sum(len(sample.token_ids) for sample in answer.outputs)
            now = time.perf_counter()
            speed = f"{tokens / (now - started):.1f} tokens/s"
            bar.update(task, completed=done, description=speed)
            if bar.disable and now - logged > _SECONDS_BETWEEN_LOG_LINES:
                logged = now
                notice(f"{done} of {total} rows, {speed}")
    notice(f"{tokens} tokens in {time.perf_counter() - started:.1f} s, {speed}", style="dim")
