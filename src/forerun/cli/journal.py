"""A batch job's output file, which is also its only memory of what is done."""

import json
import os
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from forerun.cli import records
from forerun.cli.records import Record
from forerun.errors import InputError
from forerun.files.atomic import write_atomically

_OPENING = json.dumps({"format": records.FORMAT}).removesuffix("}").encode()
"""How every record starts, which tells a torn record from a line that is not ours."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a job needs to remember of a record."""

    fingerprint: str
    failed: bool
    truncated: bool

    @classmethod
    def of(cls, record: Record) -> Self:
        truncated = any(sample["finish_reason"] == "length" for sample in records.samples(record))
        return cls(record["fingerprint"], record["error"] is not None, truncated and record["error"] is None)


class Journal:
    """JSON Lines with one record for each finished row. Reading it changes nothing; `mend` comes before `append`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.outcomes: dict[str, Outcome] = {}
        """By the row's id, as text."""
        self._is_whole = True
        if path.is_file():
            for record in self._read():
                if str(record["id"]) in self.outcomes:
                    raise InputError(f"{path} has two results for the id {record['id']!r}. Remove one of them.")
                self.outcomes[str(record["id"])] = Outcome.of(record)

    def mend(self, forget: Collection[str]) -> None:
        """Drop the records with the ids in `forget`, and end the file with a whole line."""
        if forget:
            self._rewrite_without(forget)
        elif not self._is_whole:
            # In place, because the disk may have no room for a copy.
            with self._path.open("r+b") as file:
                last = deque(file, maxlen=1)[0]
                if _parse(last) is None:
                    file.truncate(file.tell() - len(last))
                else:
                    file.write(b"\n")
        self._is_whole = True

    def append(self, record: Record) -> None:
        """Returns once the record is on the disk."""
        try:
            with self._path.open("ab") as file:
                file.write(records.line(record).encode())
                file.flush()
                if self._path.is_file():
                    os.fsync(file.fileno())
        except OSError as error:
            error.filename = str(self._path)
            raise
        self.outcomes[str(record["id"])] = Outcome.of(record)

    def _read(self) -> Iterator[Record]:
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                self._is_whole = line.endswith(b"\n")
                record = _parse(line)
                # A power cut can leave zeros where the last write should be.
                start = line.rstrip(b"\0")[: len(_OPENING)]
                if record is None and (not line.strip() or (not self._is_whole and _OPENING.startswith(start))):
                    continue
                if record is not None and record.get("version") != records.VERSION:
                    raise InputError(
                        f"{self._path}, line {number}: Its records have version {record.get('version')}, and this "
                        f"Forerun writes version {records.VERSION}. Name another --output."
                    )
                if record is None or not {"id", "fingerprint", "error", "finish_reason"} <= record.keys():
                    raise InputError(
                        f"{self._path}, line {number}: This is not the result of a batch job, so the file is left as "
                        "it is. Name another --output, or remove the line."
                    )
                yield record

    def _rewrite_without(self, forget: Collection[str]) -> None:
        kept = (record for record in self._read() if str(record["id"]) not in forget)
        write_atomically(self._path, (records.line(record).encode() for record in kept))
        self.outcomes = {key: outcome for key, outcome in self.outcomes.items() if key not in forget}


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """The journal at `path`, for this process alone. A device gets the records, but cannot be resumed."""
    if path.exists() and not path.is_file():
        yield Journal(path)
        return
    real = path.resolve()
    try:
        lock = FileLock(real.with_name(f".{real.name}.lock")).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another job is writing {path}. Wait for it to end, or name another --output.") from None
    with lock:
        yield Journal(path)


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and record.get("format") == records.FORMAT else None
