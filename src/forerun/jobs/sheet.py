"""A job's results as a table: the input's rows in their order, with the answers in new columns."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from forerun.errors import InputError
from forerun.files import Row
from forerun.files.atomic import write_atomically
from forerun.files.spreadsheets import Generated, same_cells, spreadsheet
from forerun.files.tables import Entry, field_name
from forerun.jobs import records
from forerun.jobs.journal import Journal
from forerun.jobs.rows import Rows

_COLUMNS = ("sample", "response", "reasoning", "tool_calls", "finish_reason", "error")
_SOMETIMES = ("sample", "reasoning", "tool_calls")


def wants_sheet(output: Path) -> bool:
    """The first release wrote records whatever the name, and a job that it began goes on so."""
    if output.suffix.lower() not in (".csv", ".tsv"):
        return False
    if not output.is_file():
        return True
    with output.open("rb") as file:
        return file.read(len(Rows.opening)) != Rows.opening


class Sheet:
    """The table is written whole from the records in `journal`, and never over one that somebody has edited."""

    def __init__(self, path: Path, rows: Sequence[Row], entries: Sequence[Entry]) -> None:
        self._path, self._rows, self._entries = path, rows, entries
        self.journal = path.with_name(f"{path.name}.jsonl")
        self._digest = path.with_name(f".{path.name}.sha256")
        # A spreadsheet that wrote semicolons expects them.
        self._delimiter = "\t" if path.suffix.lower() == ".tsv" else ";" if entries[0].delimiter == ";" else ","

    def require_own(self, journal: Journal) -> None:
        """Refuse a table that holds anything which the job would not write again."""
        data = self._path.read_bytes() if self._path.is_file() else b""
        if not data or (self._digest.is_file() and _digest(data) in self._digest.read_bytes().split()):
            return
        # The hidden file is not always copied with the others.
        if not (journal.outcomes and same_cells(data, self._table(journal), self._delimiter)):
            raise InputError(
                f"{self._path} is not as a job wrote it, so it is left as it is. Move it away or name another "
                f"--output. No answer is lost by that: a job keeps them in {self.journal}."
            )
        write_atomically(self._digest, _digest(data))

    def write(self, journal: Journal) -> None:
        self.require_own(journal)
        old, new = self._path.read_bytes() if self._path.is_file() else b"", self._table(journal)
        # The digests of both come first, so that a kill at any moment leaves a table that is known as the job's.
        write_atomically(self._digest, _digest(old) + b"\n" + _digest(new))
        write_atomically(self._path, new)

    def _table(self, journal: Journal) -> bytes:
        """Of the rows that have a record."""
        by_id = {str(record["id"]): record for record in journal.records()}
        lines = [
            (entry.written, answer)
            for row, entry in zip(self._rows, self._entries, strict=True)
            if str(row.id) in by_id
            for answer in _answers(by_id[str(row.id)])
        ]
        theirs = list(dict.fromkeys(heading for entry in self._entries for heading in entry.written))
        ours = [name for name in _COLUMNS if name not in _SOMETIMES or any(answer[name] for _, answer in lines)]
        table = [[*map(cells.get, theirs), *(Generated(answer[name]) for name in ours)] for cells, answer in lines]
        return spreadsheet([[*theirs, *(_unused(name, theirs) for name in ours)], *table], self._delimiter)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _answers(record: records.Record) -> Iterator[dict[str, Any]]:
    """The new cells of a row, once for each sample."""
    for number, sample in enumerate(records.samples(record), 1):
        calls = sample.get("tool_calls")
        yield {
            "sample": number if "samples" in record else None,
            "response": sample.get("content", sample["text"]),
            "reasoning": sample.get("reasoning"),
            "tool_calls": calls and json.dumps(calls, ensure_ascii=False),
            "finish_reason": sample["finish_reason"],
            "error": record["error"],
        }


def _unused(name: str, headings: Sequence[str]) -> str:
    taken = set(map(field_name, headings))
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)
