"""What a chat template can show, found by rendering small conversations."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from forerun.chat.conversation import Call, Conversation, Message, Tool
from forerun.errors import InputError

Render = Callable[[Conversation], str]

_FUNCTION = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
_TOOL = Tool({"type": "function", "function": _FUNCTION, **_FUNCTION})  # Templates read it in either form.
_CALL = Call("probe_tool", {"probe_first": 1}, id="probe0001")  # Mistral's ids must have nine characters.
_OTHER_CALL = Call("probe_tool", {"probe_second": 1}, id="probe0002")
_SYSTEM, _USER, _ASSISTANT = (Message(role, f"probe {role}") for role in ("system", "user", "assistant"))
_CALLING = Message("assistant", "", [_CALL])
_THINKING = replace(_CALLING, reasoning="probe thoughts")
_RESULT, _OTHER_RESULT = (
    Message("tool", "probe result", others={"tool_call_id": call.id, "name": call.name})
    for call in (_CALL, _OTHER_CALL)
)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The defaults describe a template that takes only turns of a user and an assistant, one after the other."""

    sample: str = ""
    """Prompts that it wrote, from which its format and its tags can be told."""
    turns: bool = True
    """It shows the text of every user and assistant. If not, it is selective by design."""

    system: bool = False
    """It takes a system message at the start."""
    later_system: bool = False
    """It shows any other system message, in its place."""
    repeated_roles: frozenset[str] = frozenset()
    """The roles that may have two turns in a row."""
    empty_roles: frozenset[str] = frozenset()
    """The roles whose turns may have no text."""
    assistant_first: bool = False
    no_user: bool = False
    """It takes a conversation in which no user has spoken."""

    tools: bool = False
    calls: bool = False
    many_calls: bool = False
    text_before_calls: bool = False
    unanswered_calls: bool = False
    """A user may speak although a call has no result."""
    results: bool = False
    lone_results: bool = False
    """It shows a result that follows no call."""
    user_after_result: bool = False
    user_keeps_prefix: bool = False
    """A user's turn after a result changes nothing before it. Many templates drop thoughts then, or move the tools."""

    thoughts: bool = False
    """It shows the thoughts that led to the latest call, if they are given apart from the text."""
    thoughts_end_at: frozenset[str] = frozenset()
    """The roles whose next turn of text makes it drop those thoughts."""

    @classmethod
    def probe(cls, render: Render, with_tools: bool) -> Self:
        """A model may have one template for conversations with tools, and another for those without."""
        probe = _Probe(render, with_tools)
        prompt, shows, takes = probe.prompt, probe.shows, probe.takes
        exchange, thinking = prompt(_USER, _CALLING, _RESULT), prompt(_USER, _THINKING, _RESULT)
        twice = (_USER, replace(_CALLING, calls=[_CALL, _OTHER_CALL]), _RESULT, _OTHER_RESULT)
        if probe.turns:
            calls, many_calls = shows(_USER, _CALLING, _RESULT, unseen="tool"), shows(*twice)
            results = _RESULT.text in exchange
        else:  # It may show nothing of what they say, so it is enough that they leave a trace.
            calls = many_calls = len(exchange) > len(prompt(_USER, replace(_CALLING, calls=()), _RESULT))
            results = len(exchange) > len(prompt(_USER, _CALLING))
        calling = _CALLING if calls else _ASSISTANT
        loop = (calling, _RESULT) if results else (calling, _USER)
        beside = replace(_CALLING, text=_ASSISTANT.text)
        interrupted = prompt(_USER, _THINKING, _RESULT, _USER)
        after = {"user": interrupted, "assistant": prompt(_USER, _THINKING, _RESULT, _ASSISTANT)}
        return cls(
            sample=probe.opening + prompt(_SYSTEM, _USER, _ASSISTANT, _USER) + (exchange if with_tools else ""),
            turns=probe.turns,
            system=shows(_SYSTEM, _USER) or not probe.turns,
            later_system=takes(_SYSTEM, _SYSTEM, _USER, _SYSTEM, _ASSISTANT, _SYSTEM, _USER, *loop, _SYSTEM),
            repeated_roles=_true_keys(
                user=takes(_USER, _USER),
                assistant=takes(_USER, _ASSISTANT, _ASSISTANT, _USER, _ASSISTANT, *loop, _ASSISTANT, _USER),
            ),
            empty_roles=_true_keys(
                user=takes(Message("user", ""), _ASSISTANT, _USER),
                assistant=takes(_USER, Message("assistant", ""), _USER),
            ),
            assistant_first=takes(_ASSISTANT, _USER) and takes(*loop, _ASSISTANT, _USER),
            no_user=takes(_SYSTEM) and takes(_SYSTEM, _ASSISTANT),
            tools=_TOOL.name in probe.opening,
            calls=calls,
            many_calls=many_calls,
            text_before_calls=shows(_USER, beside, _RESULT, _ASSISTANT, _USER, beside, _RESULT, unseen="tool"),
            unanswered_calls=takes(_USER, calling, _USER),
            results=results,
            lone_results=shows(_USER, _ASSISTANT, _RESULT, _ASSISTANT, _USER, _RESULT),
            user_after_result=takes(_USER, *loop, _USER),
            user_keeps_prefix=interrupted.startswith(thinking.partition(_RESULT.text)[0]),
            thoughts="probe thoughts" in thinking,
            thoughts_end_at=_true_keys(**{role: "probe thoughts" not in text for role, text in after.items()}),
        )

    def without_tools(self) -> Self:
        """For a template whose format of calls no reader knows, and which must therefore not teach it."""
        return replace(self, tools=False, calls=False, results=False)

    def turns_only(self) -> "Capabilities":
        """The last resort, for a conversation that the template refuses or cuts although no probe foresaw that."""
        return Capabilities(system=self.system, empty_roles=self.empty_roles)


class _Probe:
    def __init__(self, render: Render, with_tools: bool) -> None:
        self._render = render
        self._tools = [_TOOL] if with_tools else []
        self.opening = self.prompt(_USER)
        self.turns = self.shows(_USER, _ASSISTANT, _USER)

    def prompt(self, *messages: Message) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(Conversation(messages, self._tools))
        except InputError:
            return ""

    def shows(self, *messages: Message, unseen: str = "") -> bool:
        """Whether all texts and calls appear, in their order. Those of the role `unseen` need not."""
        numbered = [replace(each, text=each.text and f"probe {place} text") for place, each in enumerate(messages)]
        marks = [
            mark
            for each in numbered
            if each.role != unseen
            for mark in (each.text, *(name for call in each.calls for name in call.arguments))
        ]
        return re.search(".*?".join(filter(None, marks)), self.prompt(*numbered), re.DOTALL) is not None

    def takes(self, *messages: Message) -> bool:
        """Messages are rearranged only for a template that is seen to need it."""
        return self.shows(*messages) if self.turns else bool(self.prompt(*messages)) or not self.opening


def _true_keys(**flags: bool) -> frozenset[str]:
    return frozenset(name for name, flag in flags.items() if flag)
