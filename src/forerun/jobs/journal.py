"""A batch job's output file, which is also its only memory of what is done."""

import json
import os
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from forerun.errors import InputError
from forerun.files.atomic import write_atomically
from forerun.jobs import records
from forerun.jobs.format import Format, Outcome
from forerun.jobs.records import Record


class Journal:
    """JSON Lines with one record for each finished row. Reading it changes nothing; `mend` comes before `append`."""

    def __init__(self, path: Path, format: Format) -> None:
        self.path = path
        self._format = format
        self.outcomes: dict[str, Outcome] = {}
        self._is_whole = True
        if path.is_file():
            for _, outcome in self._read():
                if self.outcomes.setdefault(outcome.key, outcome) is not outcome:
                    raise InputError(f"{path} has two results for the id {outcome.key!r}. Remove one of them.")

    def mend(self, forget: Collection[str], fingerprints: Mapping[str, str]) -> None:
        """End the file with a whole line. If `forget` has ids, their records go, and others get new `fingerprints`."""
        if forget:
            self._rewrite(forget, fingerprints)
        elif not self._is_whole:
            # In place, because the disk may have no room for a copy.
            with self.path.open("r+b") as file:
                last = deque(file, maxlen=1)[0]
                if self._parse(last) is None:
                    file.truncate(file.tell() - len(last))
                else:
                    file.write(b"\n")
        self._is_whole = True

    def append(self, record: Record) -> Outcome:
        """Returns once the record is on the disk."""
        outcome = self._format.outcome(record)
        try:
            with self.path.open("ab") as file:
                file.write(records.line(record).encode())
                file.flush()
                self.outcomes[outcome.key] = outcome  # before the wait, in which Ctrl-C tends to come
                if self.path.is_file():
                    os.fsync(file.fileno())
        except OSError as error:
            error.filename = str(self.path)
            raise
        return outcome

    def records(self) -> Iterator[Record]:
        return (record for record, _ in self._read())

    def _read(self) -> Iterator[tuple[Record, Outcome]]:
        format = self._format
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                self._is_whole = line.endswith(b"\n")
                record = self._parse(line)
                # A power cut can leave zeros where the last write should be.
                is_torn = not self._is_whole and format.opening.startswith(line.rstrip(b"\0")[: len(format.opening)])
                if record is None and (is_torn or not line.strip()):
                    continue
                if record is not None and format.version_of(record) not in format.versions:
                    raise InputError(
                        f"{self.path}, line {number}: Its records have version {format.version_of(record)}, and this "
                        f"Forerun writes version {format.versions[-1]}. Name another --output."
                    )
                try:
                    outcome = format.outcome(record or {})
                except (LookupError, TypeError, AttributeError, ValueError):
                    raise InputError(
                        f"{self.path}, line {number}: This is not a result of such a batch job, so the file is left "
                        "as it is. Name another --output, or remove the line."
                    ) from None
                yield record or {}, outcome

    def _parse(self, line: bytes) -> Record | None:
        try:
            record = json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            return None
        return record if isinstance(record, dict) and self._format.version_of(record) is not None else None

    def _rewrite(self, forget: Collection[str], fingerprints: Mapping[str, str]) -> None:
        kept = (
            self._format.with_fingerprint(record, fingerprints[outcome.key]) if outcome.key in fingerprints else record
            for record, outcome in self._read()
            if outcome.key not in forget
        )
        write_atomically(self.path, (records.line(record).encode() for record in kept))
        self.outcomes = {key: outcome for key, outcome in self.outcomes.items() if key not in forget}


@contextmanager
def open_journal(path: Path, format: Format) -> Iterator[Journal]:
    """The journal at `path`, for this process alone. A device gets the records, but cannot be resumed."""
    if path.exists() and not path.is_file():
        yield Journal(path, format)
        return
    real = path.resolve()
    try:
        lock = FileLock(real.with_name(f".{real.name}.lock")).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another job is writing {path}. Wait for it to end, or name another --output.") from None
    with lock:
        yield Journal(path, format)
