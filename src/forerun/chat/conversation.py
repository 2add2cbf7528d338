"""A conversation, whichever front it came through, and its reading from the dictionaries of OpenAI's chat format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from forerun.chat.attachments import left_out, not_text, text_of_file
from forerun.config.validation import fault_in
from forerun.errors import InputError

Json = dict[str, Any]

# Arguments of the renderer, which must not be reached by way of the template's variables.
_NOT_VARIABLES = frozenset(
    {"self", "messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {"tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask"}
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_MEDIA_FIELDS = ("audio", "images")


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

    @classmethod
    def of(
        cls, name: str, description: str | None, parameters: Json | None, strict: bool | None, /, **others: Any
    ) -> Self:
        """With one order of keys, whichever protocol or client wrote the tool, since templates show it as JSON."""
        fields = {"name": name, "description": description, "parameters": parameters, **others}
        shown = {key: value for key, value in fields.items() if value is not None}
        return cls({"type": "function", "function": shown}, bool(strict))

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
        placed = ((message, f"messages[{place}]") for place, message in enumerate(messages))
        return cls(
            [_validated(ChatMessage, message, where).read(where) for message, where in placed],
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


def as_mapping(given: Any) -> Any:
    """The fields of a dataclass, or of a pydantic model such as the `openai` package's. Anything else as it is."""
    if isinstance(given, dict):
        return given
    if is_dataclass(given) and not isinstance(given, type):
        return asdict(given)
    return given.model_dump(exclude_none=True) if hasattr(given, "model_dump") else given


class _Object(BaseModel):
    """An object of OpenAI's chat format. None means the same as leaving a field out, and a tuple is a list."""

    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)
    EXAMPLE: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _as_dictionary(cls, given: Any) -> Json:
        if not isinstance(given := as_mapping(given), Mapping):
            raise ValueError(f"It must be a dictionary such as {cls.EXAMPLE}")
        fields = {name: value for name, value in given.items() if value is not None}
        return fields | {name: list(value) for name, value in fields.items() if isinstance(value, tuple)}


class _ContentPart(_Object):
    EXAMPLE = '{"type": "text", "text": "Hi"}'

    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: "_Content | None" = None
    reasoning: "_Content | None" = None
    file: Json | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if self.type in _TEXT_PARTS and self.words is None:
            raise ValueError(f"A {self.type} part needs its text")
        return self

    @property
    def words(self) -> Any:
        """They are in the field that the type names, or else in `text`."""
        return self.text if (own := getattr(self, self.type, None)) is None else own


_Content = str | Annotated[list[_ContentPart], Field(fail_fast=True)]


class _FunctionCall(_Object):
    EXAMPLE = '{"name": "add", "arguments": {}}'

    name: str
    arguments: Any = None


class _ToolCall(_Object):
    EXAMPLE = '{"function": {"name": "add", "arguments": {}}}'

    id: str | int | None = None
    function: _FunctionCall


def _wrapped(call: Any) -> Any:
    """Hugging Face's templates also take a call's function alone."""
    return {"function": call, **call} if isinstance(call := as_mapping(call), Mapping) else call


class ChatMessage(_Object):
    """A message of OpenAI's chat format, as the server's body and `LLM.chat` both check it."""

    EXAMPLE = '{"role": "user", "content": "Hi"}'

    role: str
    content: _Content | None = None
    tool_calls: Annotated[list[Annotated[_ToolCall, BeforeValidator(_wrapped)]], Field(fail_fast=True)] = []
    function_call: _FunctionCall | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and not (self.role in ("assistant", "tool") or self.tool_calls or self.function_call):
            raise ValueError(f"A {self.role[:40]} message needs content")
        return self

    def read(self, where: str) -> Message:
        """`where` names the message in a refusal of what is not text."""
        others = {name: value for name, value in self if name not in ChatMessage.model_fields and value is not None}
        texts, thoughts = _texts_and_thoughts([] if self.content is None else self.content, self.role, where)
        for media in filter(others.get, _MEDIA_FIELDS):
            if self.role != "tool":
                raise InputError(f"{where} has {media}, but Forerun reads only text. Remove it.")
            texts.append(left_out(media))
            del others[media]
        if self.role == "assistant" and isinstance(others.get("refusal"), str):
            texts = [text for text in (*texts, others.pop("refusal")) if text]
        # Clients that serve several protocols send the same thoughts under several names.
        thoughts += [others.pop(name) for name in _REASONING_FIELDS if isinstance(others.get(name), str)]
        reasoning = "\n".join(dict.fromkeys(thoughts)) if thoughts else None
        calls = [Call(each.name, read_arguments(each.arguments), identity) for each, identity in self.functions()]
        return Message("system" if self.role == "developer" else self.role, "\n".join(texts), calls, reasoning, others)

    def functions(self) -> list[tuple[_FunctionCall, str | None]]:
        """What it calls, each with the call's id."""
        listed = [(call.function, None if call.id is None else str(call.id)) for call in self.tool_calls]
        return [*listed, (self.function_call, None)] if self.function_call else listed


def _texts_and_thoughts(content: _Content, role: str, where: str) -> tuple[list[str], list[str]]:
    if isinstance(content, str):
        return [content], []
    texts, thoughts = [], []
    for part in content:
        if part.type in _TEXT_PARTS:
            texts.append(part.words)
        elif part.type in _REASONING_PARTS:
            if role != "assistant":
                raise InputError(f"{where} has a {part.type} part, which only an assistant's message can have.")
            if part.type != "redacted_thinking" and part.words is not None:  # No model reads redacted ones.
                thoughts += _texts_and_thoughts(part.words, "", where)[0]
        elif (text := text_of_file(part.file)) is not None:
            texts.append(text)
        elif role == "tool":
            texts.append(left_out(part.type))
        else:
            raise InputError(f"{where} has a part of {not_text(part.type)}")
    return texts, thoughts


class Function(_Object):
    """What a tool of OpenAI's chat format describes."""

    EXAMPLE = '{"name": "add", "parameters": {"type": "object"}}'

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def read(self) -> Tool:
        return Tool.of(self.name, self.description, self.parameters, self.strict, **self.model_extra or {})


def read_tool(given: Any, where: str) -> Tool:
    if callable(given):
        from transformers.utils import get_json_schema

        try:
            given = get_json_schema(given)
        except Exception as error:  # Its exceptions have no common base.
            raise InputError(f"{where} is a function that cannot be described: {error}") from error
    match as_mapping(given):
        case {"function": function}:
            return _validated(Function, function, f"{where}.function").read()
    tool = _validated(Function, given, where).read()
    return Tool(tool.function, tool.strict)


_Kind = TypeVar("_Kind", bound=_Object)


def _validated(kind: type[_Kind], given: Any, where: str) -> _Kind:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise InputError("{}: {}.".format(*fault_in(error, where))) from None
