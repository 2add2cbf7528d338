"""Takes a job from wherever it was left to its end."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from forerun.cli.exits import ROWS_FAILED
from forerun.cli.loading import load
from forerun.cli.terminal import notice, progress_bar
from forerun.cli.turns import Asking
from forerun.config import EngineConfig, SamplingParams
from forerun.errors import GenerationError, InputError
from forerun.files import Row
from forerun.jobs.fingerprints import Fingerprints
from forerun.jobs.journal import Journal, Layout, open_journal
from forerun.jobs.records import Record

if TYPE_CHECKING:
    from forerun.llm import LLM

_ERRORS_SHOWN = 5
_SECONDS_BETWEEN_LOG_LINES = 60

Answers = Generator[tuple[Row, Record], None, None]


class Job(ABC):
    """The rows of one file, and the settings that they are answered with."""

    layout: Layout

    def __init__(
        self, input: Path, rows: Sequence[Row], config: EngineConfig, params: SamplingParams, asking: Asking
    ) -> None:
        self.input, self.rows, self.config, self.params, self.asking = input, rows, config, params, asking
        self.fingerprints = Fingerprints(config, params, asking)

    @abstractmethod
    def answers(self, llm: "LLM", rows: Sequence[Row]) -> Answers:
        """Each row's record as it finishes. If the engine dies, raises `engine_died`."""

    def warn_before_resuming(self, journal: Journal) -> None:  # noqa: B027
        """Say how the earlier answers may differ from those to come."""


def most_in_flight(llm: "LLM") -> int:
    """Enough rows to keep the engine's batch full."""
    return 2 * llm.engine.config.max_num_seqs


def engine_died(cause: str) -> GenerationError:
    """It is no fault of the open rows, so they get no record, and the next run takes them up."""
    return GenerationError(f"{cause} The finished rows are kept, and the same command does the rest.")


def run_to_the_end(
    job: Job, output: Path, retry_failed: bool, publish: Callable[[Journal], Path] | None = None
) -> None:
    """`publish` writes the results in another form once every row has one, and says where."""
    total = len(job.rows)
    with open_journal(output, job.layout) as journal:
        journal.mend(forget=_failures_to_retry(journal, job, retry_failed, output))
        left = [row for row in job.rows if str(row.id) not in journal.outcomes]
        earlier = total - len(left)
        if earlier and left:
            notice(f"Resuming: {earlier} of {total} rows are already in {output}.")
            job.warn_before_resuming(journal)
        try:
            if left:
                with load(job.config, job.asking.raw) as llm, closing(job.answers(llm, left)) as answers:
                    _follow(answers, journal, job.input, earlier, total)
        except KeyboardInterrupt:
            notice(f"{len(journal.outcomes)} of {total} rows are in {output}. The same command does the rest.")
            raise
        output = publish(journal) if publish else output

    failed = sum(outcome.error is not None for outcome in journal.outcomes.values())
    truncated = sum(outcome.truncated and outcome.error is None for outcome in journal.outcomes.values())
    notice(
        f"{total} rows are in {output}: {total - failed - truncated} complete, {truncated} truncated, "
        f"{failed} failed" + (f"; {earlier} are from an earlier run." if earlier else ".")
    )
    if failed:
        notice("A failed row's record names the cause. Mend the row and rerun, or add --retry-failed.")
        raise typer.Exit(ROWS_FAILED)


def _failures_to_retry(journal: Journal, job: Job, retry_failed: bool, output: Path) -> set[str]:
    """Ids of the failed rows that have changed since, or of all. Refuses answers that belong to another job."""
    by_id, fingerprints = {str(row.id): row for row in job.rows}, job.fingerprints
    retry = set()
    for key, outcome in journal.outcomes.items():
        row = by_id.get(key)
        changed = row is None or outcome.fingerprint not in (fingerprints.of(row), fingerprints.by_first_scheme(row))
        if outcome.error is not None and (changed or retry_failed):
            retry.add(key)
        elif changed:
            cause = "that row, the model, its template or a setting has changed since"
            raise InputError(
                f"{output} holds an answer for the id {key}, but {cause if row else f'{job.input} has no such row'}. "
                "So as not to mix two jobs, it is left as it is. Undo the change, remove that record, or name another "
                "--output."
            )
    return retry


def _follow(answers: Answers, journal: Journal, input: Path, earlier: int, total: int) -> None:
    """Save each answer and show the progress: as a bar on a terminal, and otherwise as a line now and then."""
    started = logged = time.perf_counter()
    tokens = errors = 0
    speed = "Working"
    with progress_bar() as bar:
        task = bar.add_task(speed, total=total, completed=earlier)
        for done, (row, record) in enumerate(answers, earlier + 1):
            journal.append(record)
            outcome = journal.outcomes[str(row.id)]
            if outcome.error is not None and (errors := errors + 1) <= _ERRORS_SHOWN:
                notice(f"{input}, line {row.line}: {outcome.error}", style="yellow")
            tokens += outcome.tokens
            now = time.perf_counter()
            speed = f"{tokens / (now - started):.1f} tokens/s"
            bar.update(task, completed=done, description=speed)
            if bar.disable and now - logged > _SECONDS_BETWEEN_LOG_LINES:
                logged = now
                notice(f"{done} of {total} rows, {speed}")
    notice(f"{tokens} tokens in {time.perf_counter() - started:.1f} s, {speed}", style="dim")
