"""The one chat request, to which every protocol, the Python API and batch jobs translate."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

import pydantic

from forerun.chat.conversation import Conversation, Tool, read_tool
from forerun.chat.thoughts import Effort
from forerun.config import SamplingParams
from forerun.config.sampling import checked_copy
from forerun.config.validation import STRICT, Settings, checked
from forerun.errors import InputError

# Claude Code puts this line first and changes it with each request, so no prefix of its prompt would be cached.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=STRICT)
class TurnOptions(Settings):
    """What a request asks of the assistant's next turn."""

    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: list[str] | None = None
    """The names of the only tools that the model is shown. None shows them all."""
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking_token_budget: Annotated[int | None, pydantic.Field(ge=0)] = None
    think_first: bool | None = None
    """Whether thoughts may precede an answer or a call that a grammar holds. By default, if they are asked for."""
    thinks_unasked: bool = True
    """False turns the template's thinking off unless the request asks for thoughts."""
    default_variables: dict[str, Any] = field(default_factory=dict)
    """Template variables that the effort and the conversation's own variables override."""
    streamed: bool = False
    """A stream reports a call as soon as it begins. A whole answer reports only the calls that were completed."""


@dataclass(frozen=True)
class ChatRequest:
    """`forerun.chat.turn.next_turn` turns it into a prompt, and a reader of the answer."""

    conversation: Conversation
    params: SamplingParams
    options: TurnOptions = field(default_factory=TurnOptions)

    def __post_init__(self) -> None:
        names = {tool.name for tool in self.conversation.tools}
        allowed = names if self.options.allowed_tools is None else set(self.options.allowed_tools)
        if unknown := sorted(allowed - names):
            raise InputError(f"tool_choice names {unknown[0]}, which is not in tools.", param="tool_choice")
        if self.options.tool_choice == "required" and not allowed:
            raise InputError("tool_choice requires a call, so tools needs at least one tool.", param="tool_choice")
        object.__setattr__(self, "conversation", _without_billing_header(self.conversation))

    @classmethod
    def read(
        cls,
        messages: Any,
        params: Any,
        *,
        tools: Any = None,
        tool_choice: Any = None,
        add_generation_prompt: Any = None,
        continue_final_message: Any = False,
        chat_template_kwargs: Any = None,
        **options: Any,
    ) -> Self:
        """From the arguments of `LLM.chat`, which nothing has checked yet. `options` are fields of `TurnOptions`."""
        continues = checked("continue_final_message", continue_final_message, bool)
        opens_turn = checked("add_generation_prompt", add_generation_prompt, bool | None)
        conversation = Conversation.read(
            messages,
            tools,
            add_generation_prompt=not continues if opens_turn is None else opens_turn,
            continue_final_message=continues,
            variables=checked("chat_template_kwargs", chat_template_kwargs or {}, dict[str, Any]),
        )
        params, asked = checked_copy(params), TurnOptions(**options | read_tool_choice(tool_choice))
        if params.thinking_token_budget is not None:
            budgets = (each.thinking_token_budget for each in (params, asked))
            asked = replace(asked, thinking_token_budget=min(each for each in budgets if each is not None))
            params = replace(params, thinking_token_budget=None)
        return cls(conversation, params, asked)

    @property
    def offered_tools(self) -> list[Tool]:
        """The tools that the model is shown, and may call."""
        allowed = [] if self.options.tool_choice == "none" else self.options.allowed_tools
        return [tool for tool in self.conversation.tools if allowed is None or tool.name in allowed]

    @property
    def thinks_first(self) -> bool:
        """Whether the model may think before an answer or a call that a grammar holds."""
        return self.asks_for_thoughts if self.options.think_first is None else self.options.think_first

    @property
    def asks_for_thoughts(self) -> bool:
        options, variables = self.options, self.conversation.variables
        switched_on = variables.get("enable_thinking") is True or variables.get("thinking") is True
        effort = options.reasoning_effort or variables.get("reasoning_effort")
        return switched_on or effort not in (None, "none") or options.thinking_token_budget is not None


def only_call_of(name: str) -> dict[str, Any]:
    """The fields of `TurnOptions` that force one call of one tool."""
    return {"tool_choice": "required", "allowed_tools": [name], "parallel_tool_calls": False}


def read_tool_choice(given: Any) -> dict[str, Any]:
    """The fields of `TurnOptions` that a `tool_choice` in OpenAI's chat format stands for."""
    match given:
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}}:
            return {"tool_choice": mode, "allowed_tools": [read_tool(each, "tool_choice").name for each in tools]}
        case {"type": "allowed_tools"}:
            raise InputError(
                'tool_choice needs "allowed_tools": {"mode": "auto" or "required", "tools": [...]}.',
                param="tool_choice",
            )
        case Mapping():
            return only_call_of(read_tool(given, "tool_choice").name)
    return {} if given is None else {"tool_choice": given}


def _without_billing_header(conversation: Conversation) -> Conversation:
    messages = []
    for message in conversation.messages:
        if message.role != "system" or not _BILLING_HEADER.search(message.text):
            messages.append(message)
        elif text := _BILLING_HEADER.sub("", message.text):
            messages.append(replace(message, text=text))
    return replace(conversation, messages=messages or conversation.messages)
