"""Rearranges a conversation so that a template shows all of it. What the template can show is left as it is."""

import logging
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from forerun.chat.capabilities import Capabilities, Render
from forerun.chat.conversation import Call, Conversation, Message
from forerun.chat.formats import CallFormat, short_id
from forerun.chat.thoughts import ThoughtStyle
from forerun.chat.tools import instructions
from forerun.errors import InputError

logger = logging.getLogger("forerun.chat")

Messages = Sequence[Message]

_TURNS_AT_EACH_END = 8


class TemplateAdapter:
    """With `plain_tools`, the template is not given tools, calls or results, which are written as text instead."""

    def __init__(
        self, render: Render, can: Capabilities, form: CallFormat, plain_tools: bool, thoughts: ThoughtStyle
    ) -> None:
        self._render = render
        self._can = can
        self._format = form
        self._thoughts = thoughts
        self._plain_tools = plain_tools
        self._warned = False

    def adapt(self, conversation: Conversation) -> Conversation:
        can, messages, tools = self._can, conversation.messages, conversation.tools
        if can.system and not can.later_system:
            messages = _with_one_system(messages)
        messages = self._alternating(messages)
        if ending := self._thoughts.format.added_ending:
            messages = [
                replace(each, reasoning=each.reasoning and each.reasoning.removesuffix(ending)) for each in messages
            ]
        if self._thoughts.known and not (can.thoughts or self._thoughts.format.always_apart):
            messages = list(map(self._thoughts_as_text, self._with_calls_shown(_without_old_thoughts(messages))))
        else:
            messages = self._with_calls_shown(messages)
        if tools and (self._plain_tools or not can.tools):
            messages, tools = self._instructed(messages, instructions(tools, self._format)), ()
        adapted = replace(conversation, messages=self._alternating(messages), tools=tools)

        lost = self._lost_role(adapted)
        if lost == "system" and can.turns:
            adapted = replace(adapted, messages=_with_system_as_user(adapted.messages))
            lost = self._lost_role(adapted)
        if lost is not None and can.turns:
            raise InputError(f"The chat template would leave out a message with the role {lost!r}. Use another role.")
        if lost is not None and not self._warned:
            self._warned = True
            logger.warning("The chat template shows only some of a conversation's messages. The model sees no others.")
        return adapted

    def _alternating(self, messages: Messages) -> Messages:
        joined: list[Message] = []
        for role, group in groupby(messages, lambda message: message.role):
            run = list(group)
            may_repeat = role not in ("user", "assistant") or role in self._can.repeated_roles
            joined += run if may_repeat else [_joined(run)]
        return joined

    def _with_calls_shown(self, messages: Messages) -> Messages:
        can = self._can
        if not self._plain_tools and can.calls:
            messages = [_as_its_format_needs(message, self._format) for message in messages]
        if not self._plain_tools and can.calls and not can.many_calls:
            messages = list(_one_call_a_turn(messages))
        # A template with a format of its own may insist on its pairs of calls and results, so it gets all or none.
        mixes_formats = can.calls and self._format.paired and not all(map(self._shows_calls, messages))
        plain = self._plain_tools or mixes_formats
        messages = [each if not plain and self._shows_calls(each) else self._calls_as_text(each) for each in messages]
        return list(_results_as_text(messages)) if plain or not can.results else messages

    def _shows_calls(self, message: Message) -> bool:
        return not message.calls or (
            self._can.calls
            and (self._can.text_beside_calls or not message.text.strip())
            and not any(isinstance(call.arguments, str) for call in message.calls)
        )

    def _calls_as_text(self, message: Message) -> Message:
        if not message.calls:
            return message
        texts = [message.text, self._format.serialize(message.calls)]
        return replace(message, text="\n".join(filter(None, texts)), calls=())

    def _thoughts_as_text(self, message: Message) -> Message:
        if not message.reasoning or (message.calls and not self._can.text_beside_calls):
            return message
        return replace(message, text=self._thoughts.serialize(message.reasoning) + message.text, reasoning=None)

    def _instructed(self, messages: Messages, instructions: str) -> Messages:
        system = Message("system", instructions)
        if messages[0].role == "system":
            return [Message("system", f"{messages[0].text}\n\n{instructions}"), *messages[1:]]
        return [system, *messages] if self._can.system else _with_system_as_user([system, *messages])

    def _lost_role(self, conversation: Conversation) -> str | None:
        """The role of the first message whose text would not be shown. Numbers stand in, since templates edit texts."""
        messages = _without_middle(conversation.messages)
        if self._can.turns and [message.role for message in messages] == ["user"]:
            return None
        numbered = [_outline(message, f"probe{place}x") for place, message in enumerate(messages)]
        outline = replace(conversation, messages=numbered, tools=conversation.tools[:1])
        try:
            shown = set(re.findall(r"probe\d+x", self._render(outline)))
        except InputError:
            return None  # The real rendering says why.
        # Text beside a call counts as reasoning in some templates, which drop that of earlier turns.
        return next((each.role for each in numbered if each.text and not each.calls and each.text not in shown), None)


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
    if not message.calls:
        return message
    if form.text_as_thoughts and message.text.strip():
        message = replace(message, text="", reasoning="\n\n".join(filter(None, (message.reasoning, message.text))))

    def adapted(call: Call) -> Call:
        if form.name != "hermes" and form.paired and isinstance(call.arguments, str):
            call = replace(call, arguments={"invalid_json": call.arguments})
        return replace(call, id=short_id(call.id or "")) if form.short_ids else call

    return replace(message, calls=list(map(adapted, message.calls)))


def _outline(message: Message, text: str) -> Message:
    return replace(message, text=message.text and text, calls=[replace(call, arguments={}) for call in message.calls])


def _without_middle(messages: Messages) -> Messages:
    """A long conversation's ends, which show what a template does with it, unless its middle has other roles."""
    turns = [place for place, message in enumerate(messages) if message.role == "user"]
    if len(turns) <= 2 * _TURNS_AT_EACH_END:
        return messages
    start, end = turns[_TURNS_AT_EACH_END], turns[-_TURNS_AT_EACH_END]
    ends = [*messages[:start], *messages[end:]]
    return ends if {each.role for each in messages[start:end]} <= {each.role for each in ends} else messages


def _joined(messages: Messages) -> Message:
    return replace(
        messages[0],
        text="\n\n".join(message.text for message in messages if message.text),
        calls=[call for message in messages for call in message.calls],
        reasoning="\n\n".join(each.reasoning for each in messages if each.reasoning) or messages[0].reasoning,
    )


def _with_one_system(messages: Messages) -> Messages:
    systems = [message for message in messages if message.role == "system"]
    return [_joined(systems), *(message for message in messages if message.role != "system")] if systems else messages


def _with_system_as_user(messages: Messages) -> Messages:
    system, *others = _with_one_system(messages)
    if others and others[0].role == "user":
        return [replace(others[0], text=_joined([system, others[0]]).text), *others[1:]]
    return [replace(system, role="user"), *others]


def _one_call_a_turn(messages: Messages) -> Iterator[Message]:
    """Each call is followed by its result."""
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        if len(message.calls) < 2:
            yield message
            continue
        results: defaultdict[str, deque[Message]] = defaultdict(deque)
        while waiting and waiting[0].role == "tool":
            result = waiting.popleft()
            results[str(result.others.get("tool_call_id", ""))].append(result)
        for place, call in enumerate(message.calls):
            yield Message(message.role, "", [call]) if place else replace(message, calls=[call])
            if own := results[call.id or ""]:
                yield own.popleft()
        yield from (result for unmatched in results.values() for result in unmatched)


def _results_as_text(messages: Messages) -> Iterator[Message]:
    for role, run in groupby(messages, lambda message: message.role):
        if role == "tool":
            yield Message("user", "\n".join(f"<tool_response>\n{result.text}\n</tool_response>" for result in run))
        else:
            yield from run
