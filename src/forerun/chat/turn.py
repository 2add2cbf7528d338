"""The assistant's next turn: what the engine is asked for, and how its answer is read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from forerun.chat.conversation import Conversation, Json
from forerun.chat.readers import AnswerReader, ForcedCallReader, FreeCallReader
from forerun.chat.template import ChatTemplate, Prompt


@dataclass(frozen=True)
class Turn:
    prompt: Prompt
    schema: Json | None
    """What the engine must hold the answer to."""
    new_reader: Callable[[], AnswerReader]
    """Each sample needs its own."""


def next_turn(
    template: ChatTemplate,
    conversation: Conversation,
    *,
    must_call: bool = False,
    many_calls: bool = True,
    schema: Json | None = None,
) -> Turn:
    """The model may call the conversation's tools, or `must_call` one. An answer that is no call fits `schema`."""
    prompt, tools, style = template.render(conversation), conversation.tools, template.tool_style
    if not tools:
        return Turn(prompt, schema, AnswerReader)
    if must_call:
        return Turn(prompt, style.call_schema(tools, many_calls), ForcedCallReader)
    if schema is not None:
        schema = style.call_schema(tools, or_answer=schema)
    return Turn(prompt, schema, partial(FreeCallReader, {tool.name for tool in tools}, many_calls))
