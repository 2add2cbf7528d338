"""OpenAI's Batch format. Its requests are read and answered as the server's routes do, but without HTTP."""

import logging
import re
import uuid
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.chat.asking import Asking
from forerun.chat.defaults import SamplingDefaults
from forerun.config.sampling import GENERATION_CONFIG_FIELDS
from forerun.errors import ForerunError, InputError, shown
from forerun.files import Row
from forerun.jobs.executor import Task, Updates
from forerun.jobs.format import CUT_OFF, Format, Outcome, is_cut_off
from forerun.jobs.older import changed_flags
from forerun.jobs.records import Record
from forerun.llm import LLM

if TYPE_CHECKING:
    from forerun.server.answers import Answer
    from forerun.server.job import Job

logger = logging.getLogger("forerun.jobs")

_VERSION = 2
_ID = re.compile(r"batch_req_v(?P<version>\d{1,9})_(?P<fingerprint>[0-9a-z.-]+)_[0-9a-f]+")
"""The format has no field of ours, so a line's id carries what a rerun needs. In version 1 that was one hash."""
_FLAGS = (*GENERATION_CONFIG_FIELDS.values(), "seed")


class OpenAiBatch(Format):
    opening = b'{"id": "batch_req_v'
    versions = (1, _VERSION)

    def __init__(self, input: Path, asking: Asking) -> None:
        if asking != Asking(sampling=asking.sampling) or asking.sampling.keys() - _FLAGS:
            flags = ", ".join("--" + name.replace("_", "-") for name in _FLAGS)
            raise InputError(
                f"{input} is in OpenAI's Batch format, where each body has its own messages and settings. "
                f"Of the flags for those, only {flags} can give defaults. Leave out the others."
            )
        self._asking = asking

    def version_of(self, record: Record) -> int | None:
        found = _ID.fullmatch(str(record.get("id")))
        return int(found["version"]) if found else None

    def outcome(self, record: Record) -> Outcome:
        body, error = record["response"]["body"], record["error"]
        choices, usage = body.get("choices", ()), body.get("usage") or {}
        truncated = body.get("status") == "incomplete" or any(each["finish_reason"] == "length" for each in choices)
        tokens = usage.get("completion_tokens", usage.get("output_tokens", 0))
        longest = tokens // (len(choices) or 1)  # at least, since the usage is a sum
        fingerprint = record["id"].split("_")[3]
        return Outcome(str(record["custom_id"]), fingerprint, error and error["message"], truncated, tokens, longest)

    def settings_of(self, row: Row) -> dict[str, Any]:
        return row.request["body"] | {"url": row.request["url"]}

    def reader(self, llm: LLM, rows: Collection[Row], older: bool) -> Callable[[Row], Task]:
        from forerun.server.offline import Offline  # The web stack is slow to import, and other jobs do without it.

        model = llm.engine.config.model
        named = (row.request["body"].get("model") for row in rows)
        if others := list(dict.fromkeys(name for name in named if isinstance(name, str) and name != model)):
            logger.info("%s also answers the requests for %s.", model, shown(others))
        defaults = self._asking.defaults(llm.engine.generation_config)
        if older:  # All are stated, so that a choice is sampled.
            defaults = SamplingDefaults(
                {}, {"temperature": 1.0, **defaults.recommended, **changed_flags(defaults.stated)}
            )
        server = Offline(llm.engine, defaults, think_first=True if older else None)

        def task_of(row: Row) -> Task:
            job, answer = server.prepare(row.request["url"], row.request["body"])
            return Task(partial(job.requests, llm.engine), partial(_answered, row, job, answer))

        return task_of

    def failure(self, row: Row, error: Exception) -> Record:
        from forerun.server.errors import api_error

        refusal = api_error(error)
        if refusal is not error and not isinstance(error, ForerunError):  # a bug, which the response does not name
            logger.error("The request in line %d failed.", row.line, exc_info=error)
        body = refusal.body()
        cause = body["error"]
        return _record(
            row, refusal.status_code, body, {"code": cause["code"] or cause["type"], "message": cause["message"]}
        )

    def with_fingerprint(self, record: Record, fingerprint: str) -> Record:
        return record | {"id": f"batch_req_v{_VERSION}_{fingerprint}_{record['id'].rpartition('_')[2]}"}


def _answered(row: Row, job: "Job", answer: "Answer", updates: Updates) -> Record:
    for index, update in updates:
        if update.error is not None:
            raise job.failure(update)
        answer.gather(index, update)
    body = answer.whole()
    is_cut = any(is_cut_off(job.params.constraint, *ending) for ending in _endings(body))
    return _record(row, 200, body, {"code": "max_tokens_reached", "message": CUT_OFF} if is_cut else None)


def _endings(body: Record) -> list[tuple[str | None, str]]:
    """Why each sample of a response ended, and its answer."""
    if "choices" in body:
        return [
            (each["finish_reason"], each["text"] if "text" in each else each["message"]["content"] or "")
            for each in body["choices"]
        ]
    parts = (part for item in body["output"] if item["type"] == "message" for part in item["content"])
    return [("length" if body["status"] == "incomplete" else "stop", "".join(part["text"] for part in parts))]


def _record(row: Row, status: int, body: Record, error: dict[str, str] | None) -> Record:
    unique = uuid.uuid4().hex
    response = {"status_code": status, "request_id": f"req_{unique}", "body": body}
    return {"id": unique[:16], "custom_id": row.id, "response": response, "error": error}
