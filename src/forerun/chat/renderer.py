"""Runs a model's Jinja template on a conversation as it is."""

from dataclasses import replace
from datetime import date
from typing import Literal, get_args

from forerun.chat.conversation import Conversation, Message
from forerun.chat.dates import with_date
from forerun.errors import InputError
from forerun.text.tokenizer import Tokenizer

_Inputs = Literal["usual", "content_as_parts", "always_tools", "always_thoughts"]
"""How a template wants its input. The first way in which it shows a user's text is taken."""
_PROBE = Conversation([Message(role, f"probe {role}") for role in ("user", "assistant", "user")])


class Renderer:
    """Of the tokenizer's template, or of `source` in its place. `today` pins the date that it writes."""

    def __init__(self, tokenizer: Tokenizer, source: str | None, today: date | None) -> None:
        self._tokenizer = tokenizer
        sources = source or tokenizer.chat_template or {}
        sources = {"default": sources} if isinstance(sources, str) else sources
        self.source = "".join(sources.values())
        self._sources = {name: with_date(each, today) if today else each for name, each in sources.items()}
        """A model may have several templates, of which "tool_use" is for conversations with tools."""
        self._inputs: _Inputs = next(filter(self._shows_turns, get_args(_Inputs)), "usual")

    def __call__(self, conversation: Conversation) -> str:
        return self._run(conversation, self._inputs)

    def _shows_turns(self, inputs: _Inputs) -> bool:
        try:
            return "probe user" in self._run(_PROBE, inputs)
        except InputError:
            return False

    def _run(self, conversation: Conversation, inputs: _Inputs) -> str:
        turns = conversation.messages
        if inputs == "always_thoughts":
            turns = [
                replace(each, reasoning=each.reasoning or "") if each.role == "assistant" else each for each in turns
            ]
        messages = [turn.for_template() for turn in turns]
        if inputs == "content_as_parts":
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        tools = [tool.definition for tool in conversation.tools]
        return self._tokenizer.render_chat(
            messages,
            tools=tools if tools or inputs == "always_tools" else None,
            add_generation_prompt=conversation.add_generation_prompt,
            chat_template=self._sources.get("tool_use" if tools and "tool_use" in self._sources else "default"),
            **conversation.variables,
        )
