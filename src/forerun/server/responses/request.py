"""A request of the Responses API, and the chat request that it means."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from forerun.chat.conversation import Conversation, Message, Tool
from forerun.chat.request import only_call_of
from forerun.chat.thoughts import Effort
from forerun.server import limits
from forerun.server.bodies import validated
from forerun.server.dialects import unsupported, without_hosted
from forerun.server.errors import ApiError
from forerun.server.protocol import ContentPart, Json, Options, ToolName, Whole
from forerun.server.responses.custom_tools import CustomTool
from forerun.server.responses.items import ADDITIONAL_TOOLS, deserialized, full_name, messages_of, serialized
from forerun.server.responses.store import ResponseStore
from forerun.server.translation import Objects, OneAnswerBody, Tools, Verbosity, agreed, check_arguments, of_its_type

_MetadataKey = Annotated[str, Field(max_length=limits.MAX_METADATA_KEY)]
_MetadataValue = Annotated[str, Field(max_length=limits.MAX_METADATA_VALUE)]
_Metadata = Annotated[dict[_MetadataKey, _MetadataValue], Field(max_length=limits.MAX_METADATA_PAIRS)]
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"}


class _Function(ContentPart):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Namespace(ContentPart):
    name: ToolName
    description: str = ""
    tools: Tools


class _AdditionalTools(ContentPart):
    tools: Tools


class _Named(ContentPart):
    name: ToolName
    namespace: str | None = None


class _Allowed(ContentPart):
    mode: Literal["auto", "required"]
    tools: Tools


class _Schema(ContentPart):
    definition: Json = Field(alias="schema")


class _Text(Options):
    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: Verbosity = "medium"


class _Reasoning(Options):
    effort: Effort | None = None
    summary: str | None = None
    """None is written."""


_CALLABLE: dict[str, type[_Function | CustomTool]] = {"function": _Function, "custom": CustomTool}
_TOOLS: dict[str, type[ContentPart]] = {**_CALLABLE, "namespace": _Namespace}
_NAMED = dict.fromkeys(_CALLABLE, _Named)
_CHOICES: dict[str, type[ContentPart]] = {**_NAMED, "allowed_tools": _Allowed}
_FORMATS: dict[str, type[ContentPart]] = {"text": ContentPart, "json_object": ContentPart, "json_schema": _Schema}


@dataclass(frozen=True)
class Exchange:
    """The conversation that a request means, and what its answer needs to know of it."""

    conversation: Conversation
    history: bytes | None
    """The messages to store with the answer, if it is to be stored."""
    echo: Json
    """The settings that a response repeats."""
    functions: dict[str, Json]
    """By the name that the model uses, a function's `name` and `namespace`."""
    custom_tools: frozenset[str]
    """The names that the model uses for them."""


class ResponsesRequest(OneAnswerBody):
    input: str | Annotated[Objects, Field(max_length=limits.MAX_INPUT_ITEMS)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[Whole, Field(ge=1)] | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: Annotated[list[str], Field(fail_fast=True)] = Field(default_factory=list)
    metadata: _Metadata = Field(default_factory=dict)
    truncation: str = "disabled"
    background: bool = False
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None

    @model_validator(mode="after")
    def _refuse_what_is_lacking(self) -> Self:
        for name in "background", "conversation", "prompt", "context_management":
            if getattr(self, name):
                raise unsupported(name)
        if self.truncation != "disabled":
            raise unsupported("truncation")
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "Only /v1/chat/completions gives logprobs. Leave them out of include.", param="include")
        return self

    def exchange(self, store: ResponseStore) -> Exchange:
        history = self._history(store)
        system = [Message("system", self.instructions)] if self.instructions else []
        functions = {full_name(space, each.name): (space, each) for space, each in self._functions()}
        custom = frozenset(name for name, (_, each) in functions.items() if isinstance(each, CustomTool))
        tools = [
            Tool.of(name, each.description, each.parameters, isinstance(each, _Function) and each.strict)
            for name, (_, each) in functions.items()
        ]
        echo = self.model_dump(include=_ECHOED | {"tools", "tool_choice", "truncation"})
        echo |= {"text": {"format": self.text.format}, "reasoning": {"effort": self.reasoning.effort, "summary": None}}
        names = {name: {"name": each.name, "namespace": space} for name, (space, each) in functions.items() if space}
        stored = serialized(history) if self.store else None
        return Exchange(self._conversation(system + history, tools), stored, echo, names, custom)

    def turn_options(self) -> Json:
        return super().turn_options() | self._choice()

    def _history(self, store: ResponseStore) -> list[Message]:
        """The messages of the response that this one goes on from, and then those of the input."""
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        check_arguments(item.get("arguments") for item in items)
        history: list[Message] = []
        if self.previous_response_id is not None:
            previous = store.get(self.previous_response_id, "previous_response_id")
            history = [*deserialized(previous.history), *messages_of(map(json.loads, previous.items.values()), store)]
        history += messages_of(items, store)
        if not history:
            raise ApiError(400, "input is empty. Give a text, or a list of items.", param="input")
        return history

    def _tools(self) -> Iterator[tuple[str, Json]]:
        """Those of the field and those among the items, each with its path."""
        lists = {"tools": self.tools}
        for place, item in enumerate(() if isinstance(self.input, str) else self.input):
            if item.get("type") == ADDITIONAL_TOOLS:
                lists[f"input.{place}.tools"] = validated(_AdditionalTools, item, f"input.{place}").tools
        return ((f"{path}.{place}", tool) for path, tools in lists.items() for place, tool in without_hosted(tools))

    def _functions(self) -> Iterator[tuple[str | None, _Function | CustomTool]]:
        """Each with its namespace, whose description goes with its first."""
        for where, given in self._tools():
            tool = of_its_type(given, _TOOLS, where)
            if isinstance(tool, _Function | CustomTool):
                yield None, tool
            elif isinstance(tool, _Namespace):
                for inner, each in enumerate(tool.tools):
                    member = of_its_type(each, _CALLABLE, f"{where}.tools.{inner}")
                    if tool.description and not inner:
                        member.description = f"{tool.description}\n{member.description or ''}"
                    yield tool.name, member

    def _choice(self) -> Json:
        """The fields of `TurnOptions` that `tool_choice` stands for. A forced hosted tool is refused by its type."""
        if isinstance(self.tool_choice, str):
            return {"tool_choice": self.tool_choice}
        choice = of_its_type(self.tool_choice, _CHOICES, "tool_choice")
        if isinstance(choice, _Named):
            return only_call_of(full_name(choice.namespace, choice.name))
        assert isinstance(choice, _Allowed)
        listed = [of_its_type(each, _NAMED, "tool_choice.tools") for _, each in without_hosted(choice.tools)]
        return {"tool_choice": choice.mode, "allowed_tools": [full_name(each.namespace, each.name) for each in listed]}

    def _effort(self) -> Effort | None:
        return agreed(self.reasoning.effort, "reasoning_effort", self.reasoning_effort)

    def _token_limit(self) -> int | None:
        return agreed(self.max_output_tokens, "max_tokens", super()._token_limit())

    def _schemas(self) -> list[Json | str | None]:
        form = of_its_type(self.text.format, _FORMATS, "text.format")
        if isinstance(form, _Schema):
            return [*super()._schemas(), form.definition]
        return [*super()._schemas(), {"type": "object"} if self.text.format["type"] == "json_object" else None]
