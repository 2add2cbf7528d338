"""Times modes of decoding against each other, in interleaved runs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from forerun.bench.mode import Mode, Question, Reply
from forerun.bench.workload import batches
from forerun.config import SamplingParams
from forerun.errors import InputError
from forerun.files import Row


@dataclass(frozen=True, slots=True)
class Run:
    """One batch of prompts in one mode, from a cold prefix cache."""

    mode: str
    repeat: int
    batch: int
    rows: list[Row]
    replies: list[Reply]

    @property
    def task(self) -> str:
        tasks = {row.task or "other" for row in self.rows}
        return tasks.pop() if len(tasks) == 1 else "mixed"


def measure(
    modes: Mapping[str, Mode],
    rows: Sequence[Row],
    params: SamplingParams,
    *,
    repeats: int = 1,
    batch_size: int = 1,
    raw: bool = False,
    warm: bool = False,
    on_run: Callable[[Run], None] | None = None,
) -> list[Run]:
    """Run each batch of `rows` in every mode before going on to the next, with the modes taking turns to go first.

    A row has the same seed in every mode and repeat, so that texts can be compared at any temperature. Unless they
    are `warm`, the modes are warmed up first.
    """
    groups = batches(rows, batch_size)
    questions = checked_questions(rows, params, raw, [mode.check for mode in modes.values()])
    for mode in () if warm else modes.values():
        mode.warm_up()
    names = list(modes)
    runs = []
    for repeat in range(repeats):
        for batch, indices in enumerate(groups):
            first = (repeat + batch) % len(names)
            for name in names[first:] + names[:first]:
                replies = modes[name].answer([questions[index] for index in indices])
                runs.append(Run(name, repeat, batch, [rows[index] for index in indices], replies))
                if on_run is not None:
                    on_run(runs[-1])
    return runs


def checked_questions(
    rows: Sequence[Row], params: SamplingParams, raw: bool, checks: Sequence[Callable[[Question], object]] = ()
) -> list[Question]:
    questions = []
    for index, row in enumerate(rows):
        try:
            own = row.params(params)
            seeded = own if own.seed is not None else dataclasses.replace(own, seed=index)
            questions.append(Question(row.conversation(), seeded, raw))
            for check in checks:
                check(questions[-1])
        except InputError as error:
            raise InputError(f"The workload's prompt on line {row.line} cannot run. {error}") from None
    return questions
