"""A request of the Messages API, and the chat request that it means."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from forerun.chat.conversation import Conversation, Message, Tool
from forerun.chat.request import only_call_of
from forerun.chat.thoughts import Effort
from forerun.server import limits
from forerun.server.dialects import is_hosted, unsupported, without_hosted
from forerun.server.errors import ApiError
from forerun.server.messages.content import Turn, messages_of
from forerun.server.protocol import ContentPart, Count, Json, Options, StopString, ToolName, without_nones
from forerun.server.translation import (
    Objects,
    OneAnswerBody,
    Tools,
    agreed,
    of_its_type,
    text_in,
)


class _Tool(ContentPart):
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class _ToolChoice(ContentPart):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Format(ContentPart):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(Options):
    effort: Effort | None = None
    format: _Format | None = None


class CountTokensRequest(OneAnswerBody):
    messages: Annotated[list[Turn], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)]
    system: str | Objects = ""
    tools: Tools = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    """The name that `output_config.format` had in beta."""
    container: Any = None
    mcp_servers: Any = None
    cache_control: Any = None
    """Every prefix is cached, with or without it."""

    @model_validator(mode="after")
    def _refuse_what_is_lacking(self) -> Self:
        for name in "container", "mcp_servers":
            if getattr(self, name):
                raise unsupported(name)
        return self

    def to_conversation(self) -> Conversation:
        system = [Message("system", text)] if (text := text_in(self.system, "system")) else []
        turns = [each for place, turn in enumerate(self.messages) for each in messages_of(turn, f"messages.{place}")]
        tools = [
            of_its_type(tool, {"custom": _Tool}, f"tools.{place}", "custom")
            for place, tool in without_hosted(self.tools)
        ]
        is_prefilled = turns[-1].role == "assistant" and not turns[-1].calls
        if is_prefilled and not turns[-1].text and len(turns) > 1:
            turns, is_prefilled = turns[:-1], False
        functions = [Tool.of(tool.name, tool.description, tool.input_schema, tool.strict) for tool in tools]
        return self._conversation(system + turns, functions, is_prefilled)

    def turn_options(self) -> Json:
        """In this API a model thinks only if it is asked to. One whose template has no switch thinks anyway."""
        choice, options = self.tool_choice, super().turn_options() | {"thinks_unasked": False}
        if choice.disable_parallel_tool_use:
            options["parallel_tool_calls"] = False
        if choice.type != "tool":
            return options | {"tool_choice": "required" if choice.type == "any" else choice.type}
        if choice.name is None:
            raise ApiError(400, "tool_choice.name must name the tool to call.", param="tool_choice.name")
        if any(is_hosted(tool) and tool.get("name") == choice.name for tool in self.tools):
            message = f"tool_choice forces the hosted tool {choice.name}, which this server cannot run."
            raise ApiError(400, message, param="tool_choice", code="unsupported_value")
        return options | only_call_of(choice.name)

    def user_labels(self) -> Json:
        metadata = (self.model_extra or {}).get("metadata")
        user = metadata.get("user_id") if isinstance(metadata, dict) else None
        return super().user_labels() | ({"user_id": user} if user else {})

    def _effort(self) -> Effort | None:
        return agreed(self.output_config.effort, "reasoning_effort", self.reasoning_effort)

    def _schemas(self) -> list[Json | str | None]:
        forms = self.output_config.format, self.output_format
        return [*super()._schemas(), *(form.definition for form in forms if form)]


class MessagesRequest(CountTokensRequest):
    max_tokens: Count
    """0 only fills the prefix cache."""
    stop_sequences: Annotated[list[StopString], Field(max_length=limits.MAX_STOP_STRINGS)] | None = None

    def sampling(self) -> Json:
        return super().sampling() | without_nones({"stop": agreed(self.stop_sequences, "stop", self.stop or None)})

    def _token_limit(self) -> int:
        """The pass that ends a prompt samples a token in any case. For a limit of 0, the answer leaves it out."""
        return agreed(self.max_tokens, "max_completion_tokens", self.max_completion_tokens) or 1
