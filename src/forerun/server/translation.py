"""What the requests of the Responses and Messages APIs share: each becomes a `ChatRequest`, and so has its limits."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import Field

from forerun.server.bodies import validated
from forerun.server.dialects import unsupported
from forerun.server.errors import ApiError
from forerun.server.protocol import ChatRequest, Part, TextPart

Json = dict[str, Any]
Objects = Annotated[list[Json], Field(fail_fast=True)]

_Kind = TypeVar("_Kind", bound=Part)
_ONLY_IN_CHAT = {"n": 1, "logprobs": False, "top_logprobs": 0, "messages": None}


class Translatable(Part):
    """A field that it does not declare is read as that of a chat completion, such as `seed` or `top_k`."""

    model: str | None = None
    stream: bool = False

    def chat_request(self, **translated: Any) -> ChatRequest:
        others = self.model_extra or {}
        for name, idle in _ONLY_IN_CHAT.items():
            if others.get(name, idle) != idle:
                raise unsupported(name)
        given = {name: value for name, value in translated.items() if value is not None}
        for name, value in others.items():
            if given.get("max_tokens" if name == "max_completion_tokens" else name, value) != value:
                raise ApiError(400, f"{name} differs from this API's own field for it. Leave it out.", param=name)
        request = validated(ChatRequest, others | given | {"stream": self.stream})
        if request.n != 1:  # under another server's name
            raise unsupported("n")
        return request


def of_its_type(given: Json, kinds: Mapping[str, type[_Kind]], where: str, default: str = "") -> _Kind:
    """An object, as the model that its `type` names."""
    kind = given.get("type") or default
    if not isinstance(kind, str) or kind not in kinds:
        message = f"{where} has the type {str(kind)[:60]!r}, which this server does not support."
        raise ApiError(400, f"{message} It takes {', '.join(kinds)}.", param=where, code="unsupported_value")
    return validated(kinds[kind], given, where)


def text_in(content: str | list[Json], where: str, kinds: tuple[str, ...] = ("text",)) -> str:
    """Parts are joined with newlines. An image or a file is refused."""
    if isinstance(content, str):
        return content
    texts = []
    for place, part in enumerate(content):
        if (kind := part.get("type")) not in kinds:
            message = f"{where}.{place} has the type {str(kind)[:60]!r}, but Forerun reads only text. Remove it."
            raise ApiError(400, message, param=f"{where}.{place}", code="unsupported_value")
        words = {"type": "text", "text": part.get("refusal" if kind == "refusal" else "text")}
        texts.append(validated(TextPart, words, f"{where}.{place}").text)
    return "\n".join(texts)


def function(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": fields}


def assistant_message(texts: list[str], thoughts: list[str], calls: list[Json]) -> Json:
    reasoning = "\n".join(filter(None, thoughts)) or None
    return {"role": "assistant", "content": "\n".join(texts), "reasoning_content": reasoning, "tool_calls": calls}
