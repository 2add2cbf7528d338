"""The items of a response's input, as chat messages."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal

from pydantic import Field

from forerun.chat.conversation import Call, Message, read_arguments
from forerun.server import limits
from forerun.server.dialects import is_hosted
from forerun.server.errors import ApiError
from forerun.server.protocol import ContentPart, Json
from forerun.server.responses.custom_tools import arguments_for
from forerun.server.responses.store import ResponseStore
from forerun.server.translation import (
    Objects,
    assistant_message,
    hosted_call_note,
    of_its_type,
    result_message,
    text_in,
)

ADDITIONAL_TOOLS = "additional_tools"
"""The type of an item that holds tools, and no message."""
_TEXT_KINDS = ("input_text", "output_text", "text", "refusal")


class _Message(ContentPart):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Objects


class _Reasoning(ContentPart):
    content: Objects = Field(default_factory=list)
    summary: Objects = Field(default_factory=list)


class _Call(ContentPart):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"


class _CustomCall(_Call):
    input: str


class _Result(ContentPart):
    call_id: str
    output: str | Objects


class _Reference(ContentPart):
    id: str


_KINDS: dict[str, type[ContentPart]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _Call,
    "function_call_output": _Result,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _Result,
    "item_reference": _Reference,
}


def full_name(namespace: str | None, name: str) -> str:
    """What the model calls a function of a namespace."""
    return f"{namespace}.{name}" if namespace else name


def messages_of(items: Iterable[Json], store: ResponseStore) -> Iterator[Message]:
    """An assistant's thoughts, text and calls that follow each other are one turn."""
    for is_assistants, run in groupby(_checked(items, store), key=lambda pair: _is_assistants(pair[0])):
        texts, thoughts, calls = [], [], []
        for item, where in run:
            match item:
                case _Message(role="assistant"):
                    texts.append(text_in(item.content, f"{where}.content", _TEXT_KINDS))
                case _Message():
                    role = "system" if item.role == "developer" else item.role
                    yield Message(role, text_in(item.content, f"{where}.content", _TEXT_KINDS))
                case _Reasoning():
                    kinds = ("reasoning_text", "summary_text", "text")
                    thoughts.append(text_in(item.content or item.summary, f"{where}.content", kinds))
                case _Call():
                    arguments = arguments_for(item.input) if isinstance(item, _CustomCall) else item.arguments
                    calls.append(Call(full_name(item.namespace, item.name), read_arguments(arguments), item.call_id))
                case _Result():
                    text = text_in(item.output, f"{where}.output", _TEXT_KINDS, is_result=True)
                    yield result_message(item.call_id, text)
        if is_assistants:
            yield assistant_message(texts, thoughts, calls)


def serialized(messages: list[Message]) -> bytes:
    return json.dumps(messages, default=vars, separators=(",", ":")).encode()


def deserialized(history: bytes) -> list[Message]:
    return [Message(**each | {"calls": [Call(**call) for call in each["calls"]]}) for each in json.loads(history)]


def _checked(items: Iterable[Json], store: ResponseStore) -> Iterator[tuple[ContentPart, str]]:
    room = limits.MAX_BODY_BYTES
    for place, given in enumerate(items):
        where = f"input.{place}"
        if given.get("type") == ADDITIONAL_TOOLS:
            continue
        if is_hosted(given):
            yield _Message(role="assistant", content=hosted_call_note(given["type"])), where
            continue
        item = of_its_type(given, _KINDS, where, "item_reference" if given.keys() <= {"id", "type"} else "message")
        if isinstance(item, _Reference):
            stored = store.item(item.id, where)
            if (room := room - len(stored)) < 0:
                message = f"The items that input refers to have more than the limit of {limits.MAX_BODY_BYTES:,} bytes."
                raise ApiError(400, f"{message} Send fewer.", param="input")
            item = of_its_type(json.loads(stored), _KINDS, where)
        yield item, where


def _is_assistants(item: ContentPart) -> bool:
    return isinstance(item, _Reasoning | _Call) or (isinstance(item, _Message) and item.role == "assistant")
