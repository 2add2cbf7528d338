"""The format whose rows are prompts or conversations, and whose results are Forerun's own records."""

import json
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from forerun.chat.asking import Asking
from forerun.chat.defaults import SamplingDefaults
from forerun.chat.turn import Turn
from forerun.engine import Request
from forerun.errors import ForerunError
from forerun.files import Row
from forerun.jobs import records
from forerun.jobs.executor import OnUpdate, Task, Updates
from forerun.jobs.format import CUT_OFF, Format, Outcome, is_cut_off
from forerun.jobs.records import Record
from forerun.llm import LLM
from forerun.outputs import RequestOutput


class Rows(Format):
    opening = json.dumps({"format": records.FORMAT}).removesuffix("}").encode()
    versions = (records.VERSION,)

    def __init__(self, asking: Asking) -> None:
        self._asking = asking

    def version_of(self, record: Record) -> Any:
        return record.get("version", 0) if record.get("format") == records.FORMAT else None

    def outcome(self, record: Record) -> Outcome:
        samples = records.samples(record)
        truncated = any(sample["finish_reason"] == "length" for sample in samples)
        tokens = [sample.get("completion_tokens", 0) for sample in samples]
        return Outcome(
            str(record["id"]), str(record["fingerprint"]), record["error"], truncated, sum(tokens), max(tokens)
        )

    def settings_of(self, row: Row) -> dict[str, Any]:
        return row.request

    def reader(self, llm: LLM, rows: Collection[Row], older: bool) -> Callable[[Row], Task]:
        asking = self._asking
        defaults = asking.defaults(llm.engine.generation_config)
        if older:
            defaults = SamplingDefaults({}, {"temperature": 1.0, **asking.sampling})

        def task_of(row: Row) -> Task:
            sampling, options = row.sampling_and_options()
            if older:  # The switch in chat_template_kwargs did not yet ask for thoughts before a constraint.
                asked = options.keys() & {"reasoning_effort", "thinking_token_budget"}
                options["think_first"] = bool(asking.effort or asked)
            turn = asking.turn(llm.template, row.conversation(asking.system), defaults.params(sampling), options)
            tokens = turn.prompt.tokens()

            def requests(on_update: OnUpdate) -> list[Request]:
                prepare = partial(llm.engine.prepare, tokens, turn.params, structural_tags=turn.structural_tags)
                return [prepare(lambda update: on_update(update.index, update))]

            return Task(requests, partial(_record, row, turn, tokens))

        return task_of

    def failure(self, row: Row, error: Exception) -> Record:
        cause = str(error) if isinstance(error, ForerunError) else f"The row could not be answered: {error!r}"
        return records.failure(cause, **_identity(row))

    def with_fingerprint(self, record: Record, fingerprint: str) -> Record:
        return record | {"fingerprint": fingerprint}


def _record(row: Row, turn: Turn, prompt: list[int], updates: Updates) -> Record:
    output = RequestOutput.start(prompt, turn.params.n)
    readers = [turn.new_reader() for _ in output.outputs]
    for index, update in updates:
        output.add(update)
        readers[index].fold(update, output.outputs[index])
    record = records.result(output, **_identity(row))
    if any(is_cut_off(turn.params.constraint, each.finish_reason, each.content) for each in output.outputs):
        record["error"] = record["error"] or CUT_OFF
    return record


def _identity(row: Row) -> dict[str, Any]:
    identity = {"id": row.id, "line": row.line, "fingerprint": None}
    if not row.columns:
        return identity
    # Python reads NaN, and JSON lacks it.
    return identity | {"columns": json.loads(json.dumps(row.columns), parse_constant=lambda _: None)}
