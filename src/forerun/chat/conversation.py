"""A conversation, whichever front it came through, and its reading from the dictionaries of OpenAI's chat format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from forerun.errors import InputError

Json = dict[str, Any]

# Arguments of the renderer, which must not be reached by way of the template's variables.
_NOT_VARIABLES = frozenset(
    {"self", "messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {"tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask"}
)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    calls: Sequence[Call] = ()
    others: Json = field(default_factory=dict)
    """Its other fields, such as `name` and `tool_call_id`, which the template gets as they are."""

    def for_template(self) -> Json:
        """The message as Hugging Face's templates expect it."""
        plain = {"role": self.role, **self.others, "content": self.text}
        for call in self.calls:
            function = {"name": call.name, "arguments": call.arguments}
            identity = {} if call.id is None else {"id": call.id}
            plain.setdefault("tool_calls", []).append(identity | {"type": "function", "function": function})
        return plain


@dataclass(frozen=True)
class Tool:
    definition: Json
    """What the template is shown: `{"type": "function", "function": ...}`, or the function alone."""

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
            [_tool(tool, f"tools[{place}]") for place, tool in enumerate(tools or ())],
            **options,
        )


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InputError(f'{where} must be a dictionary such as {{"role": "user", "content": "Hi"}}.')
    others = dict(given)
    role, content, calls = others.pop("role"), others.pop("content", None), others.pop("tool_calls", None) or ()
    if content is None and (calls or role == "assistant"):
        content = ""
    elif isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"The content of {where} must be text, or a list of text parts.")
    return Message("system" if role == "developer" else role, content, [_call(call, where) for call in calls], others)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _call(given: Any, where: str) -> Call:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'Each call in {where} must be like {{"function": {{"name": "add", "arguments": {{}}}}}}.')
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise InputError(f"The arguments string of a tool call is not valid JSON: {error}.") from None
    return Call(function["name"], arguments, given.get("id"))


def _tool(given: Any, where: str) -> Tool:
    if callable(given):
        from transformers.utils import get_json_schema

        try:
            given = get_json_schema(given)
        except Exception as error:  # Its exceptions have no common base.
            raise InputError(f"{where} is a function that cannot be described: {error}") from error
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'{where} must be like {{"type": "function", "function": {{"name": "add"}}}}.')
    return Tool(dict(given))
