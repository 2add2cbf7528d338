"""A conversation, whichever front it came through, and its reading from the dictionaries of OpenAI's chat format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any, Self

from forerun.config.validation import checked
from forerun.errors import InputError

Json = dict[str, Any]

# Arguments of the renderer, which must not be reached by way of the template's variables.
_NOT_VARIABLES = frozenset(
    {"self", "messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {"tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask"}
)
_TEXT_PARTS = ("text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_MEDIA_FIELDS = ("audio", "images")
_TOOL_FIELDS = {"description": str | None, "parameters": dict[str, Any] | None, "strict": bool | None}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Json | str
    """A string holds arguments that are no JSON object, such as ones that were cut off."""
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    calls: Sequence[Call] = ()
    reasoning: str | None = None
    """An assistant's thoughts, if they came apart from its text. The template decides whether to show them."""
    others: Json = field(default_factory=dict)
    """Its other fields, such as `name` and `tool_call_id`, which the template gets as they are."""

    def for_template(self) -> Json:
        """The message as Hugging Face's templates expect it."""
        plain = {"role": self.role, **self.others, "content": self.text}
        if self.reasoning is not None:
            plain |= {"reasoning_content": self.reasoning, "thinking": self.reasoning}
        for call in self.calls:
            function = {"name": call.name, "arguments": call.arguments}
            identity = {} if call.id is None else {"id": call.id}
            plain.setdefault("tool_calls", []).append(identity | {"type": "function", "function": function})
        return plain


@dataclass(frozen=True)
class Tool:
    definition: Json
    """What the template is shown: `{"type": "function", "function": ...}`, or the function alone."""
    strict: bool = False
    """Its arguments must fit its schema, also where the model is free not to call it."""

    @property
    def function(self) -> Json:
        function: Json = self.definition.get("function", self.definition)
        return function

    @property
    def name(self) -> str:
        return str(self.function["name"])


@dataclass(frozen=True)
class Conversation:
    """All that a chat template is given."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Json = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.add_generation_prompt and self.continue_final_message:
            raise InputError("continue_final_message needs add_generation_prompt to be false.")
        if reserved := sorted(_NOT_VARIABLES & self.variables.keys()):
            raise InputError(f"chat_template_kwargs cannot set {', '.join(reserved)}.")

    @classmethod
    def read(cls, messages: Any, tools: Any = None, **options: Any) -> Self:
        """From messages and tools that nothing has checked yet. `options` are the other fields."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise InputError('A conversation is a list of one or more messages: [{"role": "user", "content": "Hi"}].')
        if tools and not isinstance(tools, list | tuple):
            raise InputError("tools must be a list.")
        return cls(
            [_message(message, f"messages[{place}]") for place, message in enumerate(messages)],
            [read_tool(tool, f"tools[{place}]") for place, tool in enumerate(tools or ())],
            **options,
        )


def read_arguments(given: Any) -> Json | str:
    """A call's arguments as an object, though they be null, or JSON in a string. Anything else stays text."""
    value = given
    try:
        while isinstance(value, str):
            value = json.loads(value, strict=False) if value.strip() else None
        if isinstance(given, str):
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return str(given)
    return dict(value or {}) if isinstance(value, Mapping | None) else str(given)


def left_out(kind: str) -> str:
    """What the model reads in place of a part of a tool's result that is not text.

    An agent cannot take such a result out of its history, so a refusal would end its conversation for good.
    """
    return f"[A part of the type {kind[:40]} was left out, since this model reads only text.]"


def as_mapping(given: Any) -> Any:
    """The fields of a dataclass, or of a pydantic model such as the `openai` package's. Anything else as it is."""
    if isinstance(given, dict):
        return given
    if is_dataclass(given) and not isinstance(given, type):
        return asdict(given)
    return given.model_dump(exclude_none=True) if hasattr(given, "model_dump") else given


def _message(given: Any, where: str) -> Message:
    given = as_mapping(given)
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InputError(f'{where} must be a dictionary such as {{"role": "user", "content": "Hi"}}.')
    others = {name: value for name, value in given.items() if value is not None}
    role = others.pop("role")
    if media := [name for name in _MEDIA_FIELDS if others.get(name)]:
        raise InputError(f"{where} has {media[0]}, but Forerun reads only text. Remove it.")
    calls = others.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise InputError(f"The tool_calls of {where} must be a list.")
    if "function_call" in others:
        calls = [*calls, others.pop("function_call")]
    texts, thoughts = _content(others.pop("content", [] if calls or role == "assistant" else None), role, where)
    if role == "assistant" and isinstance(others.get("refusal"), str):
        texts = [text for text in (*texts, others.pop("refusal")) if text]
    # Clients that serve several protocols send the same thoughts under several names.
    thoughts += [others.pop(name) for name in _REASONING_FIELDS if isinstance(others.get(name), str)]
    reasoning = "\n".join(dict.fromkeys(thoughts)) if thoughts else None
    role = "system" if role == "developer" else role
    return Message(role, "\n".join(texts), [_call(call, where) for call in calls], reasoning, others)


def _content(content: Any, role: str, where: str) -> tuple[list[str], list[str]]:
    """The texts and the thoughts in a message's content."""
    if isinstance(content, str):
        return [content], []
    malformed = InputError(f"The content of {where} must be text, or a list of text parts.")
    if not isinstance(content, list | tuple):
        raise malformed
    texts, thoughts = [], []
    for part in map(as_mapping, content):
        if not isinstance(part, Mapping) or not isinstance(kind := part.get("type"), str):
            raise malformed
        words = part.get(kind, part.get("text"))
        if kind in _TEXT_PARTS:
            if not isinstance(words, str):
                raise malformed
            texts.append(words)
        elif role == "tool" and kind not in _REASONING_PARTS:
            texts.append(left_out(kind))
        elif kind not in _REASONING_PARTS:
            raise InputError(f"{where} has a part of the type {kind[:40]!r}, but Forerun reads only text. Remove it.")
        elif role != "assistant":
            raise InputError(f"{where} has a {kind} part, which only an assistant's message can have.")
        elif words is not None:  # Redacted thoughts have no words that a model could read.
            thoughts += _content(words, "", where)[0]
    return texts, thoughts


def _call(given: Any, where: str) -> Call:
    given = as_mapping(given)
    function = as_mapping(given.get("function", given)) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'Each call in {where} must be like {{"function": {{"name": "add", "arguments": {{}}}}}}.')
    identity = None if given.get("id") is None else str(given["id"])
    return Call(function["name"], read_arguments(function.get("arguments")), identity)


def read_tool(given: Any, where: str) -> Tool:
    if callable(given):
        from transformers.utils import get_json_schema

        try:
            given = get_json_schema(given)
        except Exception as error:  # Its exceptions have no common base.
            raise InputError(f"{where} is a function that cannot be described: {error}") from error
    given = as_mapping(given)
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'{where} must be like {{"type": "function", "function": {{"name": "add"}}}}.')
    for name, kind in _TOOL_FIELDS.items():
        checked(f"The {name} of {where}", function.get(name), kind)
    # One order of keys, whichever protocol or client wrote the tool, since templates show it as JSON.
    ordered = dict.fromkeys(("name", "description", "parameters")) | dict(function)
    shown = {name: value for name, value in ordered.items() if name != "strict" and value is not None}
    definition = {"type": "function", "function": shown} if "function" in given else shown
    return Tool(definition, function.get("strict") is True)
