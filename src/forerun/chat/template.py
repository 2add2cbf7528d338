"""A conversation as a prompt."""

from dataclasses import dataclass, replace
from typing import Any

from forerun.chat.conversation import Conversation
from forerun.chat.tools import ToolFormat, ToolStyle
from forerun.errors import InputError
from forerun.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    """A rendered conversation. Its text can be measured before the work of tokenizing it."""

    text: str
    _tokenizer: Tokenizer

    def tokens(self, add_special_tokens: bool = False) -> list[int]:
        """By default the start token is the template's to write."""
        return self._tokenizer.encode(self.text, add_special_tokens)


class ChatTemplate:
    """A model's chat template, or `source` in its place. Several threads may use one.

    A front that `reads_calls` needs them in a format that it knows: `tool_format`, or else the template's.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        source: str | None = None,
        reads_calls: bool = False,
        tool_format: ToolFormat | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._source = source
        self._reads_calls = reads_calls
        self.tool_style = ToolStyle.of(tokenizer, tool_format)

    def render(self, conversation: Conversation) -> Prompt:
        if self._reads_calls and not self.tool_style.native:
            messages = self.tool_style.as_plain_messages(conversation.messages, conversation.tools)
            conversation = replace(conversation, messages=messages, tools=())
        text = self.tokenizer.render_chat(
            [message.for_template() for message in conversation.messages],
            tools=[tool.definition for tool in conversation.tools] or None,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            chat_template=self._source,
            **conversation.variables,
        )
        return Prompt(text, self.tokenizer)

    def encode(self, messages: list[dict[str, Any]], raw: bool = False) -> list[int]:
        """Tokens that ask for an answer. If `raw`, or without a template, those of a lone user message as it is."""
        conversation = Conversation.read(messages)
        if self.tokenizer.has_chat_template and not raw:
            return self.render(conversation).tokens()
        if [message.role for message in conversation.messages] == ["user"]:
            return self.tokenizer.encode(conversation.messages[0].text)
        way_out = "Leave out --raw" if raw else "This model has none: give one with --chat-template"
        raise InputError(
            f"A system message or a conversation needs a chat template. {way_out}, or send one plain prompt."
        )
