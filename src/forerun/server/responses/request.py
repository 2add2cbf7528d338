"""A request of the Responses API, and the chat request that it means."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from forerun.chat.thoughts import Effort
from forerun.server import limits
from forerun.server.dialects import unsupported
from forerun.server.errors import ApiError
from forerun.server.protocol import ChatRequest, Options, Part, ToolName, Whole
from forerun.server.responses.items import full_name, messages_of
from forerun.server.responses.store import ResponseStore, encoded
from forerun.server.translation import Json, Objects, Translatable, function, of_its_type

_Tools = Annotated[Objects, Field(max_length=limits.MAX_TOOLS)]
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"}


class _Function(Part):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Namespace(Part):
    name: ToolName
    description: str = ""
    tools: _Tools


class _Named(Part):
    name: ToolName
    namespace: str | None = None


class _Allowed(Part):
    mode: Literal["auto", "required"]
    tools: _Tools


class _Schema(Part):
    definition: Json = Field(alias="schema")


class _Text(Options):
    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: str | None = None


class _Reasoning(Options):
    effort: Effort | None = None
    summary: str | None = None
    """None is written."""


_TOOLS: dict[str, type[Part]] = {"function": _Function, "namespace": _Namespace}
_CHOICES: dict[str, type[Part]] = {"function": _Named, "allowed_tools": _Allowed}
_FORMATS: dict[str, type[Part]] = {"text": Part, "json_object": Part, "json_schema": _Schema}


@dataclass(frozen=True)
class Exchange:
    """A request, and what its answer needs to know of it."""

    chat: ChatRequest
    history: bytes | None
    """The messages to store with the answer, if it is to be stored."""
    echo: Json
    """The settings that a response repeats."""
    functions: dict[str, Json]
    """By the name that the model uses, a function's `name` and `namespace`."""


class ResponsesRequest(Translatable):
    input: str | Annotated[Objects, Field(max_length=limits.MAX_INPUT_ITEMS)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[Whole, Field(ge=1)] | None = None
    tools: _Tools = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: Annotated[list[str], Field(fail_fast=True)] = Field(default_factory=list)
    metadata: Annotated[dict[str, str], Field(max_length=16)] = Field(default_factory=dict)
    truncation: str = "disabled"
    background: bool = False
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None

    def translated(self, store: ResponseStore) -> Exchange:
        self._refuse_what_is_lacking()
        history: list[Json] = []
        if self.previous_response_id is not None:
            previous = store.get(self.previous_response_id, "previous_response_id")
            history = [*json.loads(previous.history), *messages_of(map(json.loads, previous.items.values()), store)]
        history += messages_of(
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input, store
        )
        if not history:
            raise ApiError(400, "input is empty. Give a text, or a list of items.", param="input")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        functions = {full_name(space, each.name): (space, each) for space, each in self._functions()}
        choice, offered = self._choice(set(functions))
        chat = self.chat_request(
            messages=system + history,
            tools=[
                function(name, each.description, each.parameters, each.strict)
                for name, (_, each) in functions.items()
                if name in offered
            ],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            max_tokens=self.max_output_tokens,
            reasoning_effort=self.reasoning.effort,
            verbosity=self.text.verbosity,
            guided_json=self._schema(),
        )
        echo = self.model_dump(include=_ECHOED | {"tools", "tool_choice", "truncation"})
        echo |= {"text": {"format": self.text.format}, "reasoning": {"effort": self.reasoning.effort, "summary": None}}
        names = {name: {"name": each.name, "namespace": space} for name, (space, each) in functions.items() if space}
        return Exchange(chat, encoded(history) if self.store else None, echo, names)

    def _refuse_what_is_lacking(self) -> None:
        for name in "background", "conversation", "prompt", "context_management":
            if getattr(self, name):
                raise unsupported(name)
        if self.truncation != "disabled":
            raise unsupported("truncation")
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "Only /v1/chat/completions gives logprobs. Leave them out of include.", param="include")

    def _functions(self) -> Iterator[tuple[str | None, _Function]]:
        """Each with its namespace, whose description goes with its first. A hosted tool is refused by its type."""
        for place, given in enumerate(self.tools):
            tool = of_its_type(given, _TOOLS, where := f"tools.{place}")
            if isinstance(tool, _Function):
                yield None, tool
            elif isinstance(tool, _Namespace):
                for inner, each in enumerate(tool.tools):
                    member = of_its_type(each, {"function": _Function}, f"{where}.tools.{inner}")
                    if tool.description and not inner:
                        member.description = f"{tool.description}\n{member.description or ''}"
                    yield tool.name, member

    def _choice(self, names: set[str]) -> tuple[str | Json, set[str]]:
        """A chat's `tool_choice`, and the functions that are offered."""
        if isinstance(self.tool_choice, str):
            return self.tool_choice, names
        choice = of_its_type(self.tool_choice, _CHOICES, "tool_choice")
        if isinstance(choice, _Named):
            return {"function": {"name": full_name(choice.namespace, choice.name)}}, names
        assert isinstance(choice, _Allowed)
        listed = [of_its_type(each, {"function": _Named}, "tool_choice.tools") for each in choice.tools]
        allowed = {full_name(each.namespace, each.name) for each in listed}
        if unknown := sorted(allowed - names):
            raise ApiError(400, f"tool_choice names {unknown[0]}, which is not in tools.", param="tool_choice")
        return choice.mode, allowed

    def _schema(self) -> Json | None:
        form = of_its_type(self.text.format, _FORMATS, "text.format")
        if isinstance(form, _Schema):
            return form.definition
        return {"type": "object"} if self.text.format["type"] == "json_object" else None
