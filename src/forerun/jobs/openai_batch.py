"""The job in OpenAI's Batch format. Its requests go through the server's own routes, in this process and on no port."""

import asyncio
import json
import re
import uuid
from collections import deque
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.cli.terminal import notice
from forerun.cli.turns import Asking
from forerun.config import EngineConfig, SamplingParams
from forerun.config.sampling import GENERATION_CONFIG_FIELDS
from forerun.errors import InputError, shown
from forerun.files import Row
from forerun.jobs.journal import Layout, Outcome
from forerun.jobs.records import Record
from forerun.jobs.running import Answers, Job, engine_died, most_in_flight
from forerun.server.settings import ServerConfig

if TYPE_CHECKING:
    import httpx2

    from forerun.llm import LLM

_VERSION = 1
_ID = re.compile(r"batch_req_v(?P<version>\d{1,9})_(?P<fingerprint>[0-9a-f]+)_[0-9a-f]+")
"""The format has no field of ours, so a line's id carries what a rerun needs."""
_UNBOUNDED = 2**31


def _version_of(record: Record) -> int | None:
    found = _ID.fullmatch(str(record.get("id")))
    return int(found["version"]) if found else None


def _outcome(record: Record) -> Outcome:
    body, error = record["response"]["body"], record["error"]
    cut = any(choice["finish_reason"] == "length" for choice in body.get("choices", ()))
    usage = body.get("usage") or {}
    tokens = usage.get("completion_tokens", usage.get("output_tokens", 0))
    fingerprint = record["id"].split("_")[3]
    truncated = cut or body.get("status") == "incomplete"
    return Outcome(str(record["custom_id"]), fingerprint, error and error["message"], truncated, tokens)


class OpenAiBatch(Job):
    layout = Layout(b'{"id": "batch_req_v', _VERSION, _version_of, _outcome)

    def __init__(
        self, input: Path, rows: Sequence[Row], config: EngineConfig, params: SamplingParams, asking: Asking
    ) -> None:
        super().__init__(input, rows, config, params, asking)
        unset = SamplingParams(max_tokens=None, seed=params.seed)  # --seed seeds the engine too
        given = [each.name for each in fields(params) if getattr(params, each.name) != getattr(unset, each.name)]
        if asking != Asking() or set(given) - set(GENERATION_CONFIG_FIELDS.values()):
            flags = ", ".join("--" + name.replace("_", "-") for name in GENERATION_CONFIG_FIELDS.values())
            raise InputError(
                f"{input} is in OpenAI's Batch format, where each body has its own messages and settings. "
                f"Of the flags for those, only {flags} can give defaults. Leave out the others."
            )
        self._defaults = {key: getattr(params, name) for key, name in GENERATION_CONFIG_FIELDS.items() if name in given}

    def answers(self, llm: "LLM", rows: Sequence[Row]) -> Answers:
        import httpx2

        from forerun.server.app import make_app  # The web stack is slow to import, and other jobs do without it.

        named = (row.request["body"].get("model") for row in rows)
        names = tuple(dict.fromkeys([self.config.model, *(name for name in named if isinstance(name, str))]))
        if len(names) > 1:
            notice(f"{self.config.model} also answers the requests for {shown(list(names[1:]))}.", style="dim")
        settings = ServerConfig(
            model_names=names,
            max_queued_requests=_UNBOUNDED,  # the rows in flight are counted here
            override_generation_config=self._defaults,
            reasoning_parser="auto",
        )
        app = make_app(llm.engine, settings)
        client = httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app), base_url="http://batch", trust_env=False, timeout=None
        )
        waiting = deque(rows)
        running: dict[asyncio.Task[tuple[int, Record]], Row] = {}
        with app.state.generations.threads, asyncio.Runner() as runner:
            while waiting or running:
                while waiting and len(running) < most_in_flight(llm):
                    row = waiting.popleft()
                    running[runner.get_loop().create_task(_ask(client, **row.request))] = row
                done, _ = runner.run(asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))
                for task in sorted(done, key=lambda task: task.result()[0]):  # answers before the engine's death
                    status, body = task.result()
                    if status == 503:
                        raise engine_died(llm.engine.failure or body["error"]["message"])
                    row = running.pop(task)
                    yield row, self._record(row, status, body)

    def _record(self, row: Row, status: int, body: Record) -> Record:
        unique, error = uuid.uuid4().hex, body.get("error")
        return {
            "id": f"batch_req_v{_VERSION}_{self.fingerprints.of(row)}_{unique[:16]}",
            "custom_id": row.id,
            "response": {"status_code": status, "request_id": f"req_{unique}", "body": body},
            "error": error and {"code": error["code"] or error["type"], "message": error["message"]},
        }


async def _ask(client: "httpx2.AsyncClient", url: str, body: dict[str, Any]) -> tuple[int, Record]:
    from forerun.server.errors import ApiError

    if body.get("stream"):
        return 400, ApiError(400, "A batch cannot stream. Leave out stream.", param="stream").body()
    # As it was written, so that the route refuses what is no JSON of its own accord.
    response = await client.post(url, content=json.dumps(body), headers={"Content-Type": "application/json"})
    return response.status_code, response.json()
