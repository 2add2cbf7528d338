"""A request of the Messages API, and the chat request that it means."""

from typing import Annotated, Any, Literal

from pydantic import Field

from forerun.chat.thoughts import Effort
from forerun.server import limits, protocol
from forerun.server.bodies import validated
from forerun.server.dialects import unsupported
from forerun.server.messages.signatures import thoughts_in
from forerun.server.protocol import ChatRequest, Options, Part, StopString, TextPart, ToolName, Whole
from forerun.server.translation import Json, Objects, Translatable, assistant_message, function, of_its_type, text_in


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


class _Tool(Part):
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class _ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(protocol.Thinking):
    display: Literal["summarized", "omitted"] = "summarized"  # type: ignore[assignment]


class _Format(Part):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(Options):
    effort: Effort | None = None
    format: _Format | None = None


_BLOCKS: dict[str, dict[str, type[Part]]] = {
    "system": {"text": TextPart},
    "user": {"text": TextPart, "tool_result": _ToolResult},
    "assistant": {"text": TextPart, "thinking": _Thoughts, "redacted_thinking": _Thoughts, "tool_use": _ToolUse},
}


class CountTokensRequest(Translatable):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)]
    system: str | Objects = ""
    tools: Annotated[Objects, Field(max_length=limits.MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    """The name that `output_config.format` had in beta."""
    container: Any = None
    mcp_servers: Any = None
    cache_control: Any = None
    """Every prefix is cached, with or without it."""

    def translated(self, **others: Any) -> ChatRequest:
        for name in "container", "mcp_servers":
            if getattr(self, name):
                raise unsupported(name)
        system = [{"role": "system", "content": text}] if (text := text_in(self.system, "system")) else []
        turns = [each for place, turn in enumerate(self.messages) for each in _messages(turn, f"messages.{place}")]
        tools = [
            of_its_type(tool, {"custom": _Tool}, f"tools.{place}", "custom") for place, tool in enumerate(self.tools)
        ]
        form, choice = self.output_config.format or self.output_format, self.tool_choice
        is_prefilled = turns[-1]["role"] == "assistant" and not turns[-1]["tool_calls"]
        if is_prefilled and not turns[-1]["content"] and len(turns) > 1:
            turns, is_prefilled = turns[:-1], False
        return self.chat_request(
            messages=system + turns,
            continue_final_message=is_prefilled or None,
            tools=[function(tool.name, tool.description, tool.input_schema, tool.strict) for tool in tools],
            tool_choice=_tool_choice(choice),
            parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
            thinking=self.thinking and self.thinking.model_dump(exclude={"display"}),
            reasoning_effort=self.output_config.effort,
            guided_json=form and form.definition,
            **others,
        )


class MessagesRequest(CountTokensRequest):
    max_tokens: Annotated[Whole, Field(ge=1)]
    stop_sequences: Annotated[list[StopString], Field(max_length=limits.MAX_STOP_STRINGS)] | None = None

    def translated(self, **others: Any) -> ChatRequest:
        return super().translated(max_tokens=self.max_tokens, stop=self.stop_sequences, **others)


def _tool_choice(choice: _ToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"function": validated(protocol.Function, {"name": choice.name}, "tool_choice").model_dump()}
    return "required" if choice.type == "any" else choice.type


def _messages(message: _Message, where: str) -> list[Json]:
    """The results in a user's turn come first, each as a message of its own."""
    given = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
    texts, thoughts, calls, results = [], [], [], []
    for place, each in enumerate(given):
        match block := of_its_type(each, _BLOCKS[message.role], here := f"{where}.content.{place}"):
            case TextPart():
                texts.append(block.text)
            case _Thoughts():
                thoughts.append(block.thinking or thoughts_in(block.signature))
            case _ToolUse():
                calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
            case _ToolResult():
                text = ("Error: " if block.is_error else "") + text_in(block.content, f"{here}.content")
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": text})
    if message.role == "assistant":
        return [assistant_message(texts, thoughts, calls)]
    return results if results and not texts else [*results, {"role": message.role, "content": "\n".join(texts)}]
