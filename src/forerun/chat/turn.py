"""The assistant's next turn: what the engine is asked for, and how its answer is read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from forerun.chat.conversation import Conversation, Json
from forerun.chat.readers import AnswerReader, ForcedCallReader, FreeReader, SkippedTagReader
from forerun.chat.tags import CALL, END_CALL, END_THINK, OTHER_CALL_OPENERS, THINK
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
    if tools and must_call:
        return Turn(prompt, style.call_schema(tools, many_calls), ForcedCallReader)
    names = {tool.name for tool in tools}
    if schema is not None and not tools:
        return Turn(prompt, schema, AnswerReader)
    if schema is not None:
        return Turn(prompt, style.call_schema(tools, or_answer=schema), partial(FreeReader, names, many_calls))

    tokens = template.tokenizer.added_token_ids
    openers = [CALL, *(tag for tag in OTHER_CALL_OPENERS if tag in tokens)]
    tags = {tokens[tag]: tag for tag in (THINK, END_THINK, END_CALL, *openers) if tag in tokens}
    reasoning = _is_reasoning(prompt, conversation)
    return Turn(prompt, None, lambda: SkippedTagReader(FreeReader(names, many_calls, reasoning, openers), tags))


def _is_reasoning(prompt: Prompt, conversation: Conversation) -> bool:
    """Whether the answer begins inside a block of thoughts, which the template or a continued message has opened."""
    if not conversation.continue_final_message:
        return prompt.text.rstrip().endswith(THINK)
    last = conversation.messages[-1]
    return last.role == "assistant" and last.text.lstrip().startswith(THINK) and END_THINK not in last.text
