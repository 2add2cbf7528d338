"""What a format of batch jobs provides: it reads rows into tasks, and writes and reads their records."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from forerun.config.structured import Constraint
from forerun.files import Row
from forerun.jobs.executor import Task
from forerun.jobs.records import Record
from forerun.llm import LLM

CUT_OFF = "The answer was cut off before it fit its schema, choice or pattern. Raise --max-tokens, or the row's limit."


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a job needs to remember of a record."""

    key: str
    """The row's id, as text."""
    fingerprint: str
    error: str | None
    truncated: bool
    tokens: int
    longest: int
    """The tokens of its longest sample."""


class Format(ABC):
    opening: bytes
    """How every record starts, which tells a torn record from a line that is not ours."""
    versions: tuple[int, ...]
    """Those that it reads. It writes the last."""

    @abstractmethod
    def version_of(self, record: Record) -> Any:
        """None for an object that is no record of this format."""

    @abstractmethod
    def outcome(self, record: Record) -> Outcome: ...

    @abstractmethod
    def settings_of(self, row: Row) -> dict[str, Any]:
        """All that the row asks for, by name."""

    @abstractmethod
    def reader(self, llm: LLM, rows: Collection[Row], older: bool) -> Callable[[Row], Task]:
        """What turns each of `rows` into a task. An `older` job keeps the defaults of Forerun 0.1, which began it."""

    @abstractmethod
    def failure(self, row: Row, error: Exception) -> Record:
        """The record of a row that could not run."""

    @abstractmethod
    def with_fingerprint(self, record: Record, fingerprint: str) -> Record: ...


def is_cut_off(constraint: Constraint | None, finish_reason: str | None, answer: str) -> bool:
    """Whether a limit on tokens left an answer short of its constraint. It may have ended a whole one."""
    if constraint is None or finish_reason != "length":
        return False
    if constraint.kind == "json":
        with suppress(ValueError, RecursionError):
            return type(json.loads(answer)) in (int, float)  # more digits could have followed
    return not (constraint.kind == "choice" and answer in constraint.source)
