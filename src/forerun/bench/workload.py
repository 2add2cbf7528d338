"""The prompts of a benchmark, and their order."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from forerun.config import SamplingParams
from forerun.errors import InputError
from forerun.files import Row, read_prompts

BUILT_IN = Path(__file__).with_name("workload.jsonl")


def read_workload(path: Path | None = None, per_task: int | None = None, encoding: str | None = None) -> list[Row]:
    """The first `per_task` rows of each task, taking the tasks in turn so that none has the machine's best minutes."""
    path = path or BUILT_IN
    tasks: dict[str, list[Row]] = {}
    for row in read_prompts(path, encoding):
        try:
            row.conversation()
            if row.params(SamplingParams(max_tokens=None)).n != 1 or "speculate" in row.request:
                raise InputError("A benchmark sets n and speculate itself. Remove them from the row.")
        except InputError as error:
            raise InputError(f"{path}, line {row.line}: {error}") from None
        task = (row.task or "").strip().lower() or "other"
        tasks.setdefault(task, []).append(dataclasses.replace(row, task=task))
    turns = itertools.zip_longest(*(rows[:per_task] for rows in tasks.values()))
    return [row for turn in turns for row in turn if row is not None]


def batches(rows: Sequence[Row], size: int, flag: str = "batch_size") -> list[list[int]]:
    """Indices of `rows` in full batches. The first rows fill up the last batch."""
    if size > len(rows):
        raise InputError(
            f"A batch of {size} needs as many different prompts, but the workload has {len(rows)}. "
            f"Give more with --input or --per-task, or lower {flag}."
        )
    return [[index % len(rows) for index in range(start, start + size)] for start in range(0, len(rows), size)]
