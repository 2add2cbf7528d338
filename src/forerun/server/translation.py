"""What the three chat protocols share. Each body translates itself straight to the parts of a `ChatRequest`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, AliasChoices, Field, model_validator

from forerun.chat.attachments import FILE_PARTS, left_out, not_text, text_of_file
from forerun.chat.conversation import Call, Conversation, Message, Tool
from forerun.chat.thoughts import Effort
from forerun.errors import PromptTooLongError
from forerun.server import limits
from forerun.server.bodies import validated
from forerun.server.dialects import notice_verbosity, unsupported
from forerun.server.errors import ApiError
from forerun.server.protocol import ContentPart, Count, GenerationRequest, Json, Options, TextPart, TokenLimit

Objects = Annotated[list[Json], Field(fail_fast=True)]
Tools = Annotated[Objects, Field(max_length=limits.MAX_TOOLS)]
Verbosity = Annotated[Literal["low", "medium", "high"], AfterValidator(notice_verbosity)]

_Kind = TypeVar("_Kind", bound=ContentPart)
_Value = TypeVar("_Value")


class Thinking(Options):
    """Anthropic's field, which other servers take in a chat completion too."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    """Nothing is summarized: all but "omitted" show the thoughts in full."""


class ChatBody(GenerationRequest):
    """The fields that every chat protocol takes here, beside its own."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    thinking: Thinking | None = None
    thinking_token_budget: TokenLimit = Field(
        -1, validation_alias=AliasChoices("thinking_token_budget", "reasoning_budget")
    )

    @property
    def omits_thoughts(self) -> bool:
        """Whether the answer leaves them out. The model writes the same tokens either way."""
        return self.thinking is not None and self.thinking.display == "omitted"

    def turn_options(self) -> Json:
        """The fields of `TurnOptions` that the request gives."""
        effort, thinking = self._effort(), self.thinking
        if thinking is not None:
            effort = "none" if thinking.type == "disabled" else effort or "high"
        budgets = (self.thinking_token_budget, thinking.budget_tokens if thinking else None)
        return {
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": effort,
            "thinking_token_budget": min((each for each in budgets if each is not None and each >= 0), default=None),
            "streamed": self.stream,
        }

    def _effort(self) -> Effort | None:
        return self.reasoning_effort

    def _conversation(
        self, messages: Sequence[Message], tools: Sequence[Tool], prefilled: bool = False
    ) -> Conversation:
        continues, opens_turn = prefilled or self.continue_final_message, self.add_generation_prompt
        opens_turn = not continues if opens_turn is None else opens_turn
        return Conversation(messages, tools, opens_turn, continues, self.chat_template_kwargs)


class OneAnswerBody(ChatBody):
    """That of a protocol whose answer has no list of choices."""

    @model_validator(mode="after")
    def _has_one_sample(self) -> Self:
        if self.n != 1:
            raise unsupported("n")
        return self


def agreed(own: _Value | None, name: str, other: _Value | None) -> _Value | None:
    """The value of a protocol's `own` field, or of the chat completion's field `name` for the same thing."""
    if own is not None and other is not None and own != other:
        raise ApiError(400, f"{name} differs from this API's own field for it. Leave it out.", param=name)
    return other if own is None else own


def of_its_type(given: Json, kinds: Mapping[str, type[_Kind]], where: str, default: str = "") -> _Kind:
    """An object, as the model that its `type` names."""
    kind = given.get("type") or default
    if not isinstance(kind, str) or kind not in kinds:
        message = f"{where} has the type {str(kind)[:60]!r}, which this server does not support."
        raise ApiError(400, f"{message} It takes {', '.join(kinds)}.", param=where, code="unsupported_value")
    return validated(kinds[kind], given, where)


def text_in(content: str | list[Json], where: str, kinds: tuple[str, ...] = ("text",), is_result: bool = False) -> str:
    """Parts are joined with newlines. One that is not text is refused, or in a tool's result replaced with a note."""
    if isinstance(content, str):
        return content
    texts = []
    for place, part in enumerate(content):
        if (kind := part.get("type")) in kinds:
            words = {"type": "text", "text": part.get("refusal" if kind == "refusal" else "text")}
            texts.append(validated(TextPart, words, f"{where}.{place}").text)
        elif kind in FILE_PARTS and (text := text_of_file(part)) is not None:
            texts.append(text)
        else:
            texts.append(in_place_of(kind, f"{where}.{place}", is_result))
    return "\n".join(texts)


def in_place_of(kind: Any, where: str, is_result: bool) -> str:
    """The note for a part that is not text. Outside a tool's result, the part is refused."""
    if is_result and isinstance(kind, str):
        return left_out(kind)
    raise ApiError(400, f"{where} has {not_text(kind)}", param=where, code="unsupported_value")


def check_arguments(arguments: Iterable[Any]) -> None:
    """Calls' arguments in strings escape the limits on a body, so count their values before any is parsed."""
    count = sum(each.count(mark) for each in arguments if isinstance(each, str) for mark in ",[{")
    if count > limits.MAX_VALUES:
        raise PromptTooLongError(
            f"The calls' arguments have {count:,} commas and opening brackets, and the limit is "
            f"{limits.MAX_VALUES:,}. Shorten the prompt."
        )


def hosted_call_note(kind: str) -> str:
    """What the model reads in place of a hosted tool's call or result, in a conversation that a vendor's model began.

    Their content is often encrypted, and the assistant's own text says what it found.
    """
    return f"[The {kind[:40]} of a hosted tool was left out.]"


def assistant_message(texts: list[str], thoughts: list[str], calls: list[Call]) -> Message:
    return Message("assistant", "\n".join(texts), calls, "\n".join(filter(None, thoughts)) or None)


def result_message(call_id: str, text: str) -> Message:
    return Message("tool", text, others={"tool_call_id": call_id})
