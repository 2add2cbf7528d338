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
from forerun.files.spreadsheets import spreadsheet
from forerun.files.tables import Entry, field_name
from forerun.jobs import records
from forerun.jobs.journal import Journal
from forerun.jobs.rows import RESULTS

_SOMETIMES = ("sample", "reasoning", "tool_calls")


def wants_sheet(output: Path) -> bool:
    """Release 0.1.0 wrote records whatever the name, and a job that it began goes on so."""
    if output.suffix.lower() not in (".csv", ".tsv"):
        return False
    if not output.is_file():
        return True
    with output.open("rb") as file:
        return file.read(len(RESULTS.opening)) != RESULTS.opening


class Sheet:
    """It is written whole, from the records in `journal`, and never over a table that it did not write as it is."""

    def __init__(self, path: Path, rows: Sequence[Row], entries: Sequence[Entry]) -> None:
        self._path, self._rows, self._entries = path, rows, entries
        self.journal = path.with_name(f"{path.name}.jsonl")
        self._digest = path.with_name(f".{path.name}.sha256")
        self._require_own()

    def write(self, journal: Journal) -> Path:
        by_id = {str(record["id"]): record for record in journal.records()}
        lines = [
            (entry.written, answer)
            for row, entry in zip(self._rows, self._entries, strict=True)
            for answer in _answers(by_id[str(row.id)])
        ]
        theirs = list(dict.fromkeys(heading for entry in self._entries for heading in entry.written))
        ours = [name for name in lines[0][1] if name not in _SOMETIMES or any(answer[name] for _, answer in lines)]
        table = [[*map(cells.get, theirs), *map(answer.get, ours)] for cells, answer in lines]
        # A spreadsheet that wrote semicolons expects them.
        delimiter = "\t" if self._path.suffix.lower() == ".tsv" else ";" if self._entries[0].delimiter == ";" else ","
        data = spreadsheet([[*theirs, *(_unused(name, theirs) for name in ours)], *table], delimiter)
        self._require_own()
        write_atomically(self._path, data)
        write_atomically(self._digest, hashlib.sha256(data).hexdigest().encode())
        return self._path

    def _require_own(self) -> None:
        if not self._path.is_file() or not (data := self._path.read_bytes()):
            return
        if not self._digest.is_file() or self._digest.read_bytes() != hashlib.sha256(data).hexdigest().encode():
            raise InputError(
                f"{self._path} is not as a job wrote it, so it is left as it is. Move it away or name another "
                f"--output. No answer is lost by that: a job keeps them in {self.journal}."
            )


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
