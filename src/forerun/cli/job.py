"""The batch job: answers each row of a file, and can be stopped and run again at any time."""

import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from forerun.cli import records
from forerun.cli.exits import ROWS_FAILED
from forerun.cli.fingerprints import Fingerprints
from forerun.cli.journal import Journal, open_journal
from forerun.cli.loading import load
from forerun.cli.options import check_destination
from forerun.cli.terminal import notice, progress_bar
from forerun.config import EngineConfig, SamplingParams
from forerun.errors import GenerationError, InputError
from forerun.files import Row, read_prompts
from forerun.files.foreign import FOREIGN_SETTINGS
from forerun.outputs import RequestOutput, Update

if TYPE_CHECKING:
    from forerun.llm import LLM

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
    fingerprints = Fingerprints(config, params, system, raw)
    with open_journal(output) as journal:
        journal.mend(forget=_failures_to_retry(journal, rows, fingerprints, retry_failed, input, output))
        left = [row for row in rows if str(row.id) not in journal.outcomes]
        earlier = len(rows) - len(left)
        if earlier and left:
            notice(f"Resuming: {earlier} of {len(rows)} rows are already in {output}.")
            _warn_of_first_scheme(journal, rows, fingerprints, config)

        def save(row: Row, answer: RequestOutput | InputError) -> None:
            identity = {"id": row.id, "line": row.line, "fingerprint": fingerprints.of(row)}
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


def _failures_to_retry(
    journal: Journal, rows: Sequence[Row], fingerprints: Fingerprints, retry_failed: bool, input: Path, output: Path
) -> set[str]:
    """Ids of the failed rows that have changed since, or of all. Refuses answers that belong to another job."""
    by_id = {str(row.id): row for row in rows}
    retry = set()
    for key, outcome in journal.outcomes.items():
        row = by_id.get(key)
        changed = row is None or outcome.fingerprint not in (fingerprints.of(row), fingerprints.by_first_scheme(row))
        if outcome.failed and (changed or retry_failed):
            retry.add(key)
        elif changed:
            cause = "that row, the model, its template or a setting has changed since"
            raise InputError(
                f"{output} holds an answer for the id {key}, but {cause if row else f'{input} has no such row'}. So as "
                "not to mix two jobs, it is left as it is. Undo the change, remove that record, or name another "
                "--output."
            )
    return retry


def _warn_of_first_scheme(
    journal: Journal, rows: Sequence[Row], fingerprints: Fingerprints, config: EngineConfig
) -> None:
    """Say how the answers of an earlier release may differ from those to come."""
    answered = ((row, journal.outcomes.get(str(row.id))) for row in rows)
    old = [row for row, outcome in answered if outcome and outcome.fingerprint != fingerprints.of(row)]
    if old and config.chat_template is not None:
        notice("An earlier release began this job, so an edit of the template may go unnoticed.", style="yellow")
    if ignored := [name for name in FOREIGN_SETTINGS if any(name in row.request for row in old)]:
        notice(f"An earlier release began this job, and its answers ignored {', '.join(ignored)}.", style="yellow")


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
