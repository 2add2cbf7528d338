"""A conversation with a running server, over OpenAI's Chat Completions."""

import json
import math
import os
import secrets
import time
from typing import Any

from forerun.bench.peers.endpoint import Endpoint
from forerun.chat.answer import AnswerReader
from forerun.chat.asking import Asking
from forerun.chat.parts import Part, Reasoning, Text
from forerun.chat.readers import Expected
from forerun.cli.dialogue.partners import Message, Partner
from forerun.cli.options import KEY_VARIABLES
from forerun.cli.printer import Printer
from forerun.cli.terminal import notice
from forerun.errors import GenerationError, InputError
from forerun.outputs import Update


class RemotePartner(Partner):
    def __init__(self, url: str, model: str | None, color: bool | None) -> None:
        key_variable = next((name for name in KEY_VARIABLES if os.environ.get(name)), KEY_VARIABLES[0])
        self._endpoint = Endpoint("server", url, key_variable)
        listed = self._endpoint.models()
        if model is not None and model not in listed:
            raise InputError(f"The server has no model {model}, only {', '.join(listed)}. Leave MODEL out.")
        # With a `user`, the server guesses from this session's earlier answers. Nobody else can know a random one.
        self._body = {"model": model or listed[0], "user": secrets.token_hex(16)}
        self._color = color
        notice(f"Talking to {self._body['model']}.", style="dim")

    def check(self, asking: Asking) -> None:
        """The server says what it refuses when it is asked."""

    def spare_tokens(self, asking: Asking, messages: list[Message]) -> float:
        """By vLLM's route for counting tokens, which other servers lack."""
        try:
            with self._endpoint.request("/../tokenize", self._body | {"messages": messages}) as response:
                counts = json.loads(response.read())
                return counts["max_model_len"] - counts["count"]
        except GenerationError as error:
            return -math.inf if "prompt is too long" in str(error) else math.inf

    def answer(self, asking: Asking, messages: list[Message], reply: Message) -> None:
        printer = Printer(self._color)
        # A server may leave the thoughts in the content, with their tags.
        reader = AnswerReader(Expected(openers=(), bare_openings=()), {})
        times: list[float] = []
        usage: dict[str, Any] = {}
        ending = None
        try:
            with self._endpoint.request(
                "/chat/completions", self._body | _settings(asking) | {"messages": messages}
            ) as response:
                for event in self._endpoint.events(response):
                    usage = event.get("usage") or usage
                    for choice in event.get("choices") or ():
                        delta, ending = choice.get("delta") or {}, choice.get("finish_reason") or ending
                        thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
                        update = Update(0, delta.get("content") or "", finish_reason=choice.get("finish_reason"))
                        times += [time.perf_counter()] * bool(thought or update.text)
                        parts = [Reasoning(thought), *reader.read(update)]
                        _keep(parts, reply)
                        printer.write_parts(parts if printer.color else [Reasoning(thought), Text(update.text)])
        finally:
            printer.end_line()
        if ending is None:
            raise GenerationError("The server ended the answer half way.")
        if isinstance(tokens := usage.get("completion_tokens"), int):
            speed = f", {(tokens - 1) / (times[-1] - times[0]):.1f} tokens/s" if len(set(times)) > 1 else ""
            notice(f"{tokens} token{'s' * (tokens != 1)}{speed}", style="dim")
        if ending == "length":
            notice("The answer was cut short by --max-tokens or the end of the context.", style="dim")


def _keep(parts: list[Part], reply: Message) -> None:
    for part in parts:
        if isinstance(part, Text | Reasoning) and part.text:
            field = "content" if isinstance(part, Text) else "reasoning_content"
            reply[field] = reply.get(field, "") + part.text


def _settings(asking: Asking) -> dict[str, Any]:
    """Only the flags that were typed, so that the server's own defaults hold for the rest."""
    body = dict(asking.sampling)
    if body.get("top_k") == 0:
        body["top_k"] = -1  # the spelling that every server takes
    if "json_schema" in body:
        schema = {"name": "answer", "schema": body.pop("json_schema")}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if "prediction" in body:
        body["prediction"] = {"type": "content", "content": body["prediction"]}
    if asking.effort is not None:
        body["reasoning_effort"] = asking.effort
    return body | {"stream": True, "stream_options": {"include_usage": True}}
