"""The content blocks of the Messages API, as chat messages."""

from typing import Literal, Self

from pydantic import Field, model_validator

from forerun.chat.attachments import text_of_file
from forerun.chat.conversation import Call, Message
from forerun.server.bodies import validated
from forerun.server.dialects import is_hosted
from forerun.server.messages.signatures import thoughts_in
from forerun.server.protocol import ContentPart, Json
from forerun.server.translation import (
    Objects,
    assistant_message,
    hosted_call_note,
    in_place_of,
    of_its_type,
    result_message,
    text_in,
)


class Turn(ContentPart):
    role: Literal["user", "assistant", "system"]
    content: str | Objects


class _Thoughts(ContentPart):
    thinking: str = ""
    signature: str = ""


class _ToolUse(ContentPart):
    id: str
    name: str
    input: Json = Field(default_factory=dict)


class _ToolResult(ContentPart):
    tool_use_id: str
    content: str | Objects = ""
    is_error: bool = False


class _Text(ContentPart):
    text: str

    def read(self, where: str, is_result: bool) -> str:
        return self.text


class _Source(ContentPart):
    type: str
    media_type: str = ""
    data: str = ""
    content: str | Objects = ""

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if (field := {"text": "data", "content": "content"}.get(self.type)) and field not in self.model_fields_set:
            raise ValueError(f"A source of the type {self.type} needs {field}")
        return self


class _Document(ContentPart):
    source: _Source
    title: str = ""
    context: str = ""

    def read(self, where: str, is_result: bool) -> str:
        if self.source.type == "text":
            text = self.source.data
        elif self.source.type == "content":
            text = text_in(self.source.content, f"{where}.source.content", is_result=is_result)
        elif self.source.media_type.startswith("text/"):
            text = text_of_file({"file_data": self.source.data}) or in_place_of("document", where, is_result)
        else:
            text = in_place_of("PDF document", where, is_result)
        return "\n".join(filter(None, (self.title, self.context, text)))


class _SearchResult(ContentPart):
    title: str
    source: str
    content: Objects

    def read(self, where: str, is_result: bool) -> str:
        text = text_in(self.content, f"{where}.content", is_result=is_result)
        return "\n".join(filter(None, (self.title, self.source, text)))


_READABLE: dict[str, type[_Text | _Document | _SearchResult]] = {
    "text": _Text,
    "document": _Document,
    "search_result": _SearchResult,
}
_BLOCKS: dict[str, dict[str, type[ContentPart]]] = {
    "system": {"text": _Text},
    "user": {**_READABLE, "tool_result": _ToolResult},
    "assistant": {"text": _Text, "thinking": _Thoughts, "redacted_thinking": _Thoughts, "tool_use": _ToolUse},
}


def messages_of(turn: Turn, where: str) -> list[Message]:
    """The results in a user's turn come first, each as a message of its own."""
    texts, thoughts, calls, results = [], [], [], []
    for place, each in enumerate(_as_blocks(turn.content)):
        if turn.role == "assistant" and is_hosted(each):
            texts.append(hosted_call_note(each["type"]))
            continue
        match block := of_its_type(each, _BLOCKS[turn.role], here := f"{where}.content.{place}"):
            case _Text() | _Document() | _SearchResult():
                texts.append(block.read(here, is_result=False))
            case _Thoughts():
                thoughts.append(block.thinking or thoughts_in(block.signature))
            case _ToolUse():
                calls.append(Call(block.name, block.input, block.id))
            case _ToolResult():
                results.append(result_message(block.tool_use_id, _result_text(block, f"{here}.content")))
    if turn.role == "assistant":
        return [assistant_message(texts, thoughts, calls)]
    return results if results and not texts else [*results, Message(turn.role, "\n".join(texts))]


def _result_text(result: _ToolResult, where: str) -> str:
    texts = []
    for place, part in enumerate(_as_blocks(result.content)):
        kind, here = part.get("type"), f"{where}.{place}"
        if isinstance(kind, str) and kind in _READABLE:
            texts.append(validated(_READABLE[kind], part, here).read(here, is_result=True))
        else:
            texts.append(in_place_of(kind, here, is_result=True))
    return ("Error: " if result.is_error else "") + "\n".join(texts)


def _as_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
