"""A request of the Messages API, and the chat request that it means."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from forerun.chat.conversation import Call, Conversation, Message
from forerun.chat.request import only_call_of
from forerun.chat.thoughts import Effort
from forerun.server import limits
from forerun.server.bodies import validated
from forerun.server.dialects import is_hosted, unsupported, without_hosted
from forerun.server.errors import ApiError
from forerun.server.messages.signatures import thoughts_in
from forerun.server.protocol import Count, Json, Options, Part, StopString, TextPart, ToolName, without_nones
from forerun.server.translation import (
    Objects,
    OneAnswerBody,
    Tools,
    agreed,
    assistant_message,
    function,
    in_place_of,
    of_its_type,
    result_message,
    text_in,
)


class _Message(Part):
    role: Literal["user", "assistant", "system"]
    content: str | Objects


class _Thoughts(Part):
    thinking: str = ""
    signature: str = ""


class _ToolUse(Part):
    id: str
    name: str
    input: Json = Field(default_factory=dict)


class _ToolResult(Part):
    tool_use_id: str
    content: str | Objects = ""
    is_error: bool = False


class _Document(Part):
    source: Json
    title: str | None = None
    context: str | None = None


class _PlainText(Part):
    data: str


class _Content(Part):
    content: str | Objects


class _SearchResult(_Content):
    title: str
    source: str


class _Tool(Part):
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class _ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Format(Part):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(Options):
    effort: Effort | None = None
    format: _Format | None = None


_BLOCKS: dict[str, dict[str, type[Part]]] = {
    "system": {"text": TextPart},
    "user": {"text": TextPart, "document": _Document, "search_result": _SearchResult, "tool_result": _ToolResult},
    "assistant": {"text": TextPart, "thinking": _Thoughts, "redacted_thinking": _Thoughts, "tool_use": _ToolUse},
}


class CountTokensRequest(OneAnswerBody):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)]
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
        turns = [each for place, turn in enumerate(self.messages) for each in _messages(turn, f"messages.{place}")]
        tools = [
            of_its_type(tool, {"custom": _Tool}, f"tools.{place}", "custom")
            for place, tool in without_hosted(self.tools)
        ]
        is_prefilled = turns[-1].role == "assistant" and not turns[-1].calls
        if is_prefilled and not turns[-1].text and len(turns) > 1:
            turns, is_prefilled = turns[:-1], False
        functions = [function(tool.name, tool.description, tool.input_schema, tool.strict) for tool in tools]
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


def _messages(message: _Message, where: str) -> list[Message]:
    """The results in a user's turn come first, each as a message of its own."""
    given = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
    texts, thoughts, calls, results = [], [], [], []
    for place, each in enumerate(given):
        match block := of_its_type(each, _BLOCKS[message.role], here := f"{where}.content.{place}"):
            case _Thoughts():
                thoughts.append(block.thinking or thoughts_in(block.signature))
            case _ToolUse():
                calls.append(Call(block.name, block.input, block.id))
            case _ToolResult():
                results.append(result_message(block.tool_use_id, _result_text(block, f"{here}.content")))
            case _:
                texts.append(_text_of(block, here, is_result=False))
    if message.role == "assistant":
        return [assistant_message(texts, thoughts, calls)]
    return results if results and not texts else [*results, Message(message.role, "\n".join(texts))]


def _result_text(result: _ToolResult, where: str) -> str:
    parts = [{"type": "text", "text": result.content}] if isinstance(result.content, str) else result.content
    texts = []
    for place, part in enumerate(parts):
        if (kind := part.get("type")) in ("text", "document", "search_result"):
            block = validated(_BLOCKS["user"][kind], part, f"{where}.{place}")
            texts.append(_text_of(block, f"{where}.{place}", is_result=True))
        else:
            texts.append(in_place_of(kind, f"{where}.{place}", is_result=True))
    return ("Error: " if result.is_error else "") + "\n".join(texts)


def _text_of(block: Part, where: str, is_result: bool) -> str:
    """That of a text, a document or a search result, after the lines that say what it is."""
    match block:
        case _SearchResult():
            lines = [block.title, block.source, text_in(block.content, f"{where}.content", is_result=is_result)]
        case _Document(source={"type": "text"}):
            lines = [
                block.title or "",
                block.context or "",
                validated(_PlainText, block.source, f"{where}.source").data,
            ]
        case _Document(source={"type": "content"}):
            content = validated(_Content, block.source, f"{where}.source").content
            text = text_in(content, f"{where}.source.content", is_result=is_result)
            lines = [block.title or "", block.context or "", text]
        case TextPart():
            lines = [block.text]
        case _:
            lines = [in_place_of("PDF document", where, is_result)]
    return "\n".join(filter(None, lines))
