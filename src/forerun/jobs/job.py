"""Takes a job from wherever it was left to its end."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from forerun.chat.asking import Asking
from forerun.config import EngineConfig
from forerun.errors import InputError
from forerun.files import Row
from forerun.files.batches import is_batch, requests_of
from forerun.files.destinations import check_destination
from forerun.files.prompts import read_prompt_entries, rows_of, tell_of_settings
from forerun.files.tables import Entry
from forerun.files.templates import PromptTemplate
from forerun.jobs.executor import execute
from forerun.jobs.format import Format, Outcome
from forerun.jobs.journal import Journal, open_journal
from forerun.jobs.openai_batch import OpenAiBatch
from forerun.jobs.records import Record
from forerun.jobs.resuming import Resumption
from forerun.jobs.rows import Rows
from forerun.jobs.sheet import Sheet, wants_sheet
from forerun.llm import LLM


@dataclass(frozen=True)
class Input:
    """A job's file of rows, and how to read it."""

    path: Path
    encoding: str | None = None
    template: PromptTemplate | None = None
    """Makes each prompt from the row's columns, all of which are then data."""
    data_columns: Collection[str] = ()
    """Columns that are data though they have the name of a setting."""

    def read(self, asking: Asking) -> tuple[Format, Sequence[Row], Sequence[Entry]]:
        if self.template is not None:
            entries = self.template.read_entries(self.path, self.encoding)
            return Rows(asking), self.template.rows_of(entries), entries
        entries = read_prompt_entries(self.path, self.encoding)
        if is_batch(entries):
            if self.data_columns:
                raise InputError(f"{self.path} is in OpenAI's Batch format, so it has no columns. Drop --data-column.")
            return OpenAiBatch(self.path, asking), requests_of(self.path, entries), entries
        rows = rows_of(self.path, entries, copies_others=True, data_columns=self.data_columns)
        tell_of_settings(self.path, rows, entries)
        return Rows(asking), rows, entries


class Job:
    """Gives each row exactly one record in its journal."""

    def __init__(self, journal: Journal, format: Format, resumption: Resumption, config: EngineConfig) -> None:
        self.journal, self._format, self._resumption = journal, format, resumption
        self.total, self.left = resumption.total, resumption.left
        """How many rows there are, and those that are still to run."""
        self.config = replace(config, chat_template_date=resumption.origin.day.isoformat())
        """Load the model with these settings."""

    def run(self, llm: LLM) -> Iterator[tuple[Row, Outcome]]:
        """Get ready now. The iterator runs the rows that are left, and yields each once its record is on the disk."""
        format, resumption = self._format, self._resumption
        resumption.tell_of_older_answers()
        # Now, since the model's files may be overwritten while the first row runs.
        fingerprints = {row.id: str(resumption.fingerprint(row)) for row in self.left}
        self.mend()
        results = execute(llm.engine, self.left, format.reader(llm, self.left, resumption.origin.older))
        return ((row, self._save(row, result, fingerprints[row.id])) for row, result in results)

    def mend(self) -> None:
        """Drop the records that no longer hold. With rows left, `run` does so, once the model has loaded."""
        upgrades = {key: str(fingerprint) for key, fingerprint in self._resumption.upgrades.items()}
        self.journal.mend(self._resumption.forget, upgrades)

    def _save(self, row: Row, result: Record | Exception, fingerprint: str) -> Outcome:
        record = self._format.failure(row, result) if isinstance(result, Exception) else result
        return self.journal.append(self._format.with_fingerprint(record, fingerprint))


@contextmanager
def open_job(config: EngineConfig, asking: Asking, input: Input, output: Path, retry_failed: bool) -> Iterator[Job]:
    """The job, for this process alone. If `output` names a table, that is written when the block ends normally."""
    format, rows, entries = input.read(asking)
    check_destination(output, input.path)
    sheet = Sheet(output, rows, entries) if wants_sheet(output) else None
    if sheet is not None:
        if not isinstance(format, Rows):
            raise InputError(
                f"{input.path} is in OpenAI's Batch format, whose results are JSON. Name a .jsonl --output."
            )
        check_destination(sheet.journal, input.path)
    with open_journal(output if sheet is None else sheet.journal, format) as journal:
        if sheet is not None:
            sheet.require_own(journal)
        job = Job(journal, format, Resumption(journal, format, rows, config, asking, retry_failed), config)
        if not job.left:
            job.mend()
        yield job
        if sheet is not None:
            sheet.write(journal)
