"""Rewrites a conversation so that a template shows all of it. What the template can show is left as it is.

How a turn is rewritten does not depend on later turns, so a prompt stays a prefix of the next one and the prefix cache
has it. The exception is thoughts, which templates drop once the assistant has moved on.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from forerun.chat import results, roles
from forerun.chat.capabilities import Capabilities, Render
from forerun.chat.conversation import Call, Conversation, Message
from forerun.chat.formats import CallFormat, short_id
from forerun.chat.roles import Messages
from forerun.chat.thoughts import ThoughtStyle
from forerun.chat.tools import instructions
from forerun.errors import InputError

logger = logging.getLogger("forerun.chat")

_TURNS_AT_EACH_END = 8


class TemplateAdapter:
    def __init__(self, render: Render, can: Capabilities, form: CallFormat, thoughts: ThoughtStyle) -> None:
        self._render = render
        self._format = form
        self._thoughts = thoughts
        self._selective = not can.turns
        self._warned = False
        plain = can.turns_only()
        ways = [can, replace(can, system=False), plain, replace(plain, system=False)]
        self._ways = [can] if self._selective else list(dict.fromkeys(ways))
        """From the one that changes least. Mistral's templates, for one, show a system message only in some places."""

    def render(self, conversation: Conversation) -> str:
        """The prompt of the first way that the template takes, and in which it drops nothing."""
        refusals = []
        for can in self._ways:
            adapted = self._adapted(conversation, can)
            try:
                self._check_shown(adapted)
                return self._render(adapted)
            except InputError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _adapted(self, conversation: Conversation, can: Capabilities) -> Conversation:
        messages, tools = conversation.messages, conversation.tools
        messages = results.in_order_of_calls(
            roles.without_repeats(messages, can), can.unanswered_calls or not can.calls
        )
        if ending := self._thoughts.format.added_ending:
            messages = [
                replace(each, reasoning=each.reasoning and each.reasoning.removesuffix(ending)) for each in messages
            ]
        if self._thoughts.known and not (can.thoughts or self._format.text_as_thoughts):
            messages = self._with_calls_shown(_without_old_thoughts(messages), can)
            messages = [self._thoughts_as_text(each, can) for each in messages]
        else:
            messages = self._with_calls_shown(messages, can)
        if tools and not can.tools:
            messages, tools = _instructed(messages, instructions(tools, self._format)), ()
        messages = roles.without_repeats(roles.with_systems_shown(messages, can), can)
        return replace(conversation, messages=roles.with_missing_turns(messages, can), tools=tools)

    def _with_calls_shown(self, messages: Messages, can: Capabilities) -> Messages:
        """Calls that the template cannot show are written into their turn's text, and results into a user's."""
        if can.calls:
            messages = [_as_its_format_needs(message, self._format) for message in messages]
        if can.calls and self._format.text_as_thoughts and not can.text_before_calls:
            messages = list(_with_text_apart_from_calls(_with_results_shown(messages, can), can))
        if can.calls and not can.many_calls:
            messages = list(_one_call_a_turn(messages))
        messages = [each if _shows_calls(each, can) else self._format.in_text(each) for each in messages]
        return _with_results_shown(messages, can)

    def _thoughts_as_text(self, message: Message, can: Capabilities) -> Message:
        if not message.reasoning or (message.calls and not can.text_before_calls):
            return message
        return replace(message, text=self._thoughts.serialize(message.reasoning) + message.text, reasoning=None)

    def _check_shown(self, conversation: Conversation) -> None:
        """Raise InputError if a text or a call would be left out. Numbers stand in, since templates edit texts."""
        messages = _without_middle(conversation.messages)
        if self._warned or (not self._selective and [message.role for message in messages] == ["user"]):
            return
        numbered = [_outline(message, place) for place, message in enumerate(messages)]
        try:
            outline = self._render(replace(conversation, messages=numbered, tools=conversation.tools[:1]))
        except InputError:
            return  # The real rendering says why.
        shown = {"", *re.findall(r"probe\d+x\d+x", outline)}
        for message in numbered:
            if shown.issuperset([message.text, *(name for call in message.calls for name in call.arguments)]):
                continue
            if not self._selective:
                raise InputError(
                    f"The chat template would leave out a message with the role {message.role!r}. Use another role."
                )
            self._warned = True
            logger.warning("The chat template shows only some of a conversation's messages. The model sees no others.")
            return


def _shows_calls(message: Message, can: Capabilities) -> bool:
    return not message.calls or (
        can.calls
        and (can.text_before_calls or not message.text.strip())
        and not any(isinstance(call.arguments, str) for call in message.calls)
    )


def _with_results_shown(messages: Messages, can: Capabilities) -> Messages:
    shown: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role != "tool" or (can.results and can.lone_results):
            shown += run
            continue
        paired = len(shown[-1].calls) if shown and can.results else 0
        shown += [*run[:paired], results.as_text(run[paired:])] if run[paired:] else run
    return shown


def _instructed(messages: Messages, instructions: str) -> Messages:
    system = Message("system", instructions)
    return [roles.joined([messages[0], system]), *messages[1:]] if messages[0].role == "system" else [system, *messages]


def _without_old_thoughts(messages: Messages) -> Messages:
    """As in the templates that show thoughts, the model sees only those since the user last spoke."""
    asked = max((place for place, message in enumerate(messages) if message.role == "user"), default=0)
    return [
        replace(each, reasoning=None) if each.reasoning and place < asked else each
        for place, each in enumerate(messages)
    ]


def _as_its_format_needs(message: Message, form: CallFormat) -> Message:
    if form.short_ids and message.role == "tool":
        identity = short_id(str(message.others.get("tool_call_id", "")))
        return replace(message, others=message.others | {"tool_call_id": identity})

    def adapted(call: Call) -> Call:
        if form.object_arguments and isinstance(call.arguments, str):
            call = replace(call, arguments={"invalid_json": call.arguments})
        return replace(call, id=short_id(call.id or "")) if form.short_ids else call

    return replace(message, calls=list(map(adapted, message.calls))) if message.calls else message


def _with_text_apart_from_calls(messages: Messages, can: Capabilities) -> Iterator[Message]:
    """Text before a call joins its thoughts while the template shows those. After that it is a turn of its own."""
    ends = [place for place, each in enumerate(messages) if each.role in can.thoughts_end_at and not each.calls]
    for place, message in enumerate(messages):
        if not (message.calls and message.text.strip()):
            yield replace(message, text="") if message.calls else message
        elif can.thoughts and not (ends and place < ends[-1]):
            yield replace(message, text="", reasoning="\n\n".join(filter(None, (message.reasoning, message.text))))
        elif "assistant" in can.repeated_roles:
            yield from (replace(message, calls=()), replace(message, text="", reasoning=None))
        else:
            yield message


def _one_call_a_turn(messages: Messages) -> Iterator[Message]:
    """Each call is followed by its result. The results are in the order of their calls."""
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(message.calls) < 2:
            yield message
            continue
        for number, call in enumerate(message.calls):
            yield Message(message.role, "", [call]) if number else replace(message, calls=[call])
            if place < len(messages) and messages[place].role == "tool":
                yield messages[place]
                place += 1


def _outline(message: Message, place: int) -> Message:
    calls = [replace(call, arguments={f"probe{place}x{number}x": 1}) for number, call in enumerate(message.calls, 1)]
    return replace(message, text=f"probe{place}x0x" if message.text.strip() else "", calls=calls)


def _without_middle(messages: Messages) -> Messages:
    """A long conversation's ends, which show what a template does with it, unless its middle has other roles."""
    turns = [place for place, message in enumerate(messages) if message.role == "user"]
    if len(turns) <= 2 * _TURNS_AT_EACH_END:  # An agent's loop has few.
        turns = [place for place, message in enumerate(messages) if message.calls]
    if len(turns) <= 2 * _TURNS_AT_EACH_END:
        return messages
    start, end = turns[_TURNS_AT_EACH_END], turns[-_TURNS_AT_EACH_END]
    ends = [*messages[:start], *messages[end:]]
    return ends if {each.role for each in messages[start:end]} <= {each.role for each in ends} else messages
