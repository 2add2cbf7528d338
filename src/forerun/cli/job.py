"""`forerun generate --input`: runs a batch job, and shows its progress and its result."""

import time
from collections.abc import Iterable
from pathlib import Path

import typer

from forerun.chat.asking import Asking
from forerun.cli.exits import ROWS_FAILED
from forerun.cli.loading import load
from forerun.cli.terminal import notice, progress_bar
from forerun.config import EngineConfig
from forerun.files import Row
from forerun.jobs.format import Outcome
from forerun.jobs.job import Input, open_job

_ERRORS_SHOWN = 5
_SECONDS_BETWEEN_LOG_LINES = 60


def run_job(config: EngineConfig, asking: Asking, input: Input, output: Path, retry_failed: bool) -> None:
    with open_job(config, asking, input, output, retry_failed) as job:
        journal, total, earlier = job.journal, job.total, job.total - len(job.left)
        if earlier and job.left:
            notice(f"Resuming: {earlier} of {total} rows are already in {journal.path}.")
        try:
            if job.left:
                with load(job.config, asking.raw) as llm:
                    _follow(job.run(llm), input.path, earlier, total)
        except KeyboardInterrupt:
            notice(f"{len(journal.outcomes)} of {total} rows are in {journal.path}. The same command does the rest.")
            raise

    failed = sum(outcome.error is not None for outcome in journal.outcomes.values())
    truncated = sum(outcome.truncated and outcome.error is None for outcome in journal.outcomes.values())
    notice(
        f"{total} rows are in {output}: {total - failed - truncated} complete, {truncated} truncated, "
        f"{failed} failed" + (f"; {earlier} are from an earlier run." if earlier else ".")
    )
    if any(outcome.truncated for outcome in journal.outcomes.values()):
        notice("With a higher --max-tokens, a rerun redoes only the rows that were cut off.", style="dim")
    if failed:
        notice("A failed row's record names the cause. Mend the row and rerun, or add --retry-failed.")
        raise typer.Exit(ROWS_FAILED)


def _follow(answers: Iterable[tuple[Row, Outcome]], input: Path, earlier: int, total: int) -> None:
    """Show the progress: as a bar on a terminal, and otherwise as a line now and then."""
    started = logged = time.perf_counter()
    tokens = errors = 0
    speed = "Working"
    with progress_bar() as bar:
        task = bar.add_task(speed, total=total, completed=earlier)
        for done, (row, outcome) in enumerate(answers, earlier + 1):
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
