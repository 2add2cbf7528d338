"""The job whose rows are prompts or conversations, and whose results are Forerun's own records."""

import json
import queue
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from forerun.chat.answer import AnswerReader
from forerun.cli.terminal import notice
from forerun.errors import InputError
from forerun.files import Row
from forerun.files.foreign import FOREIGN_SETTINGS
from forerun.jobs import records
from forerun.jobs.journal import Journal, Layout, Outcome
from forerun.jobs.records import Record
from forerun.jobs.running import Answers, Job, engine_died, most_in_flight
from forerun.outputs import RequestOutput, Update

if TYPE_CHECKING:
    from forerun.llm import LLM


def _outcome(record: Record) -> Outcome:
    samples = records.samples(record)
    truncated = any(sample["finish_reason"] == "length" for sample in samples)
    tokens = sum(sample.get("completion_tokens", 0) for sample in samples)
    return Outcome(str(record["id"]), record["fingerprint"], record["error"], truncated, tokens)


RESULTS = Layout(
    opening=json.dumps({"format": records.FORMAT}).removesuffix("}").encode(),
    version=records.VERSION,
    version_of=lambda record: record.get("version", 0) if record.get("format") == records.FORMAT else None,
    outcome=_outcome,
)


class RowsJob(Job):
    layout = RESULTS

    def answers(self, llm: "LLM", rows: Sequence[Row]) -> Answers:
        engine, waiting, in_flight = llm.engine, deque(rows), 0
        finished: queue.SimpleQueue[tuple[Row, RequestOutput]] = queue.SimpleQueue()

        def on_update(row: Row, output: RequestOutput, readers: list[AnswerReader], update: Update) -> None:
            output.add(update)
            readers[update.index].fold(update, output.outputs[update.index])
            if output.finished:
                finished.put((row, output))

        while waiting or in_flight:
            if waiting and in_flight < most_in_flight(llm):
                row = waiting.popleft()
                try:
                    params, options = row.params_and_options(self.params)
                    turn = self.asking.turn(llm.template, row.conversation(self.asking.system), params, options)
                    output = RequestOutput.start(turn.prompt.tokens(), params.n)
                    fold = partial(on_update, row, output, [turn.new_reader() for _ in range(params.n)])
                    engine.start([engine.prepare(output.prompt_token_ids, turn.params, fold, False, turn.framing)])
                    in_flight += 1
                except InputError as error:
                    yield row, records.failure(str(error), **self._identity(row))
                continue
            row, output = finished.get()
            if output.error is not None and engine.failure is not None:
                raise engine_died(output.error)
            in_flight -= 1
            yield row, records.result(output, **self._identity(row))

    def warn_before_resuming(self, journal: Journal) -> None:
        answered = ((row, journal.outcomes.get(str(row.id))) for row in self.rows)
        old = [row for row, outcome in answered if outcome and outcome.fingerprint != self.fingerprints.of(row)]
        if old and self.config.chat_template is not None:
            notice("An earlier release began this job, so an edit of the template may go unnoticed.", style="yellow")
        if ignored := [name for name in FOREIGN_SETTINGS if any(name in row.request for row in old)]:
            notice(f"An earlier release began this job, and its answers ignored {', '.join(ignored)}.", style="yellow")

    def _identity(self, row: Row) -> dict[str, Any]:
        identity = {"id": row.id, "line": row.line, "fingerprint": self.fingerprints.of(row)}
        if not row.columns:
            return identity
        # Python reads NaN, and JSON lacks it.
        return identity | {"columns": json.loads(json.dumps(row.columns), parse_constant=lambda _: None)}
