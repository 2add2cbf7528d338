"""What a chat template can show, found by rendering small conversations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from forerun.chat.conversation import Call, Conversation, Message, Tool
from forerun.errors import InputError

Render = Callable[[Conversation], str]

_FUNCTION = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
_TOOL = Tool({"type": "function", "function": _FUNCTION, **_FUNCTION})  # Templates read it in either form.
_CALL = Call("probe_tool", {"number": 1}, id="probe0001")  # Mistral's ids must have nine characters.
_SYSTEM, _USER, _ASSISTANT = (Message(role, f"probe {role}") for role in ("system", "user", "assistant"))
_CALLING = Message("assistant", "", [_CALL])
_RESULT = Message("tool", "probe result", others={"tool_call_id": _CALL.id, "name": _CALL.name})


@dataclass(frozen=True)
class Capabilities:
    sample: str
    """Prompts that it wrote, from which its format and its tags can be told."""
    turns: bool
    """It shows the text of every user and assistant. If not, it is selective by design."""
    system: bool
    """It does not refuse a system message at the start."""
    later_system: bool
    repeated_roles: frozenset[str]
    """The roles that may have two turns in a row."""
    tools: bool
    calls: bool
    many_calls: bool
    text_beside_calls: bool
    results: bool
    thoughts: bool
    """It shows the thoughts that led to the latest call, if they are given apart from the text."""

    @classmethod
    def probe(cls, render: Render, with_tools: bool) -> Self:
        """A model may have one template for conversations with tools, and another for those without."""

        def prompt(*messages: Message) -> str:
            try:
                return render(Conversation(messages, [_TOOL] if with_tools else ()))
            except InputError:
                return ""

        def shows(*messages: Message) -> bool:
            numbered = [replace(message, text=f"probe {place} text") for place, message in enumerate(messages)]
            text = prompt(*numbered)
            return all(message.text in text for message in numbered)

        opening, turns = prompt(_USER), shows(_USER, _ASSISTANT, _USER)

        def takes(*messages: Message) -> bool:
            """Messages are rearranged only for a template that is seen to need it."""
            return shows(*messages) if turns else bool(prompt(*messages)) or not opening

        repeats = {"user": takes(_USER, _USER), "assistant": takes(_USER, _ASSISTANT, _ASSISTANT, _USER)}
        exchange = prompt(_USER, _CALLING, _RESULT)
        twice = replace(_CALLING, calls=[_CALL, replace(_CALL, id="probe0002")])
        return cls(
            sample=opening + prompt(_SYSTEM, _USER, _ASSISTANT, _USER) + (exchange if with_tools else ""),
            turns=turns,
            system=bool(prompt(_SYSTEM, _USER)) or not opening,
            later_system=takes(_SYSTEM, _SYSTEM, _USER) and takes(_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER),
            repeated_roles=frozenset(role for role, taken in repeats.items() if taken),
            tools=_TOOL.name in opening,
            calls=len(exchange) > len(prompt(_USER, replace(_CALLING, calls=()), _RESULT)),
            many_calls=len(prompt(_USER, twice, _RESULT)) > len(exchange),
            text_beside_calls=len(prompt(_USER, replace(_CALLING, text=_ASSISTANT.text), _RESULT)) > len(exchange),
            results=_RESULT.text in exchange or len(exchange) > len(prompt(_USER, _CALLING)),
            thoughts=len(prompt(_USER, replace(_CALLING, reasoning=_ASSISTANT.text), _RESULT)) > len(exchange),
        )
