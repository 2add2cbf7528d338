"""Runs the rows of a job on the engine, whatever their format."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue

from forerun.engine import Engine, Request
from forerun.errors import GenerationError
from forerun.files import Row
from forerun.jobs.records import Record
from forerun.outputs import Update

OnUpdate = Callable[[int, Update], None]
"""Takes the index of a sample among all those of its row, and an update of that sample."""
Updates = Sequence[tuple[int, Update]]


@dataclass(frozen=True)
class Task:
    """A row, translated for the engine."""

    requests: Callable[[OnUpdate], list[Request]]
    record: Callable[[Updates], Record]
    """Writes the row's result from all its updates."""


@dataclass
class _Running:
    row: Row
    task: Task
    finished: "SimpleQueue[_Running]"
    unfinished: int = 0
    updates: list[tuple[int, Update]] = field(default_factory=list)

    def on_update(self, index: int, update: Update) -> None:
        # On the engine's thread, which should neither parse answers nor wake the job's thread at every step.
        self.updates.append((index, update))
        self.unfinished -= update.finish_reason is not None
        if not self.unfinished:
            self.finished.put(self)


def execute(
    engine: Engine, rows: Sequence[Row], task_of: Callable[[Row], Task]
) -> Iterator[tuple[Row, Record | Exception]]:
    """Yield each row as it finishes, with its record or with what it raised. No row's fault ends the job."""
    waiting, in_flight = deque(rows), 0
    finished: SimpleQueue[_Running] = SimpleQueue()
    while waiting or in_flight:
        result: Record | Exception
        try:
            if waiting and in_flight < 2 * engine.config.max_num_seqs:  # enough to keep the engine's batch full
                row = waiting.popleft()
                _start(engine, _Running(row, task_of(row), finished))
                in_flight += 1
                continue
            running = finished.get()
            row, in_flight = running.row, in_flight - 1
            if engine.failure is not None and any(update.error for _, update in running.updates):
                raise GenerationError(engine.failure)
            result = running.task.record(running.updates)
        except Exception as error:
            if engine.failure is not None:
                # It is no fault of the open rows, so they get no record, and the next run takes them up.
                message = f"{engine.failure} The finished rows are kept, and the same command does the rest."
                raise GenerationError(message) from None
            result = error
        yield row, result


def _start(engine: Engine, running: _Running) -> None:
    requests = running.task.requests(running.on_update)
    running.unfinished = sum(len(request.admissions) for request in requests)
    engine.start(requests)
