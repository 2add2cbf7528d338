"""Puts turns in an order of roles that a template takes. No text leaves its place in the conversation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from forerun.chat.capabilities import Capabilities
from forerun.chat.conversation import Message

Messages = Sequence[Message]

_BLANK = "..."
"""The text of a turn that has none, for a template that refuses an empty one."""


def joined(messages: Messages) -> Message:
    """One turn with the role of the first."""
    return replace(
        messages[0],
        text="\n\n".join(message.text for message in messages if message.text),
        calls=[call for message in messages for call in message.calls],
        reasoning="\n\n".join(each.reasoning for each in messages if each.reasoning) or messages[0].reasoning,
    )


def without_repeats(messages: Messages, can: Capabilities) -> Messages:
    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        may_repeat = role not in ("user", "assistant") or role in can.repeated_roles
        turns += run if may_repeat or len(run) == 1 else [joined(run)]
    return turns


def with_systems_shown(messages: Messages, can: Capabilities) -> Messages:
    """A later system message that the template would refuse, drop or move to the top becomes a user's text.

    After a result it joins that result instead, if a user's turn would make the template rewrite earlier turns.
    """
    if can.system and can.later_system:
        return messages
    opening = list(takewhile(lambda message: message.role == "system", messages))
    turns: list[Message] = []
    for role, run in groupby(messages[len(opening) :], lambda message: message.role):
        if role != "system":
            turns += run
        elif turns[-1].role == "tool" and not can.user_keeps_prefix:
            turns[-1] = joined([turns[-1], *run])
        else:
            turns.append(Message("user", joined(list(run)).text))
    if not opening or can.system:
        return [joined(opening), *turns] if opening else turns
    if turns and turns[0].role == "user":
        return [replace(turns[0], text=joined([*opening, turns[0]]).text), *turns[1:]]
    return [Message("user", joined(opening).text), *turns]


def with_missing_turns(messages: Messages, can: Capabilities) -> Messages:
    """An empty turn stands wherever the template demands one that the conversation lacks."""

    def turns() -> Iterator[Message]:
        lacks_user = not can.no_user and all(message.role != "user" for message in messages)
        previous = None
        for message in messages:
            opens = previous is None and message.role in ("assistant", "tool")
            if opens and (lacks_user or not can.assistant_first):
                yield Message("user", "")
            elif (previous, message.role) == ("tool", "user") and not can.user_after_result:
                yield Message("assistant", "")
            yield message
            previous = previous if message.role == "system" else message.role
        if previous is None and lacks_user:
            yield Message("user", "")

    needs_text = {"user", "assistant"} - can.empty_roles
    return [
        replace(each, text=_BLANK) if each.role in needs_text and not (each.text.strip() or each.calls) else each
        for each in turns()
    ]
