"""A conversation as a prompt."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any, Self

from forerun.chat.adapter import TemplateAdapter
from forerun.chat.capabilities import Capabilities
from forerun.chat.control import ControlTokens
from forerun.chat.conversation import Conversation
from forerun.chat.dates import with_date
from forerun.chat.formats import HERMES, ToolFormat, call_format
from forerun.chat.thoughts import ReasoningParser, ThoughtStyle
from forerun.chat.tools import completed
from forerun.config import EngineConfig
from forerun.errors import InputError
from forerun.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    """A rendered conversation. Its text can be measured before the work of tokenizing it."""

    text: str
    _masked: str
    """As long as `text`, but it spells only the control tokens that count."""
    _encode: Callable[[str, str, bool], list[int]]

    def tokens(self, add_special_tokens: bool = False) -> list[int]:
        """The start token is the template's to write, by default. To encode `text` anew would trust what it spells."""
        return self._encode(self.text, self._masked, add_special_tokens)

    def count_tokens(self, part: slice) -> int:
        """How many tokens a part of `text` has on its own."""
        return len(self._encode(self.text[part], self._masked[part], False))

    def followed_by(self, trusted: str) -> "Prompt":
        return Prompt(self.text + trusted, self._masked + trusted, self._encode)


class ChatTemplate:
    """A model's chat template, or `source` in its place. Several threads may use one.

    `tool_format` and `reasoning_parser` name the formats of its calls and thoughts, which are otherwise probed.
    `today` pins the date that it writes.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        allow_control_tokens: bool = False,
        *,
        source: str | None = None,
        today: date | None = None,
        tool_format: ToolFormat | None = None,
        reasoning_parser: ReasoningParser | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        sources = source or tokenizer.chat_template or {}
        sources = {"default": sources} if isinstance(sources, str) else sources
        self.writes_date = any("strftime_now" in each for each in sources.values())
        self._sources = {name: with_date(each, today) if today else each for name, each in sources.items()}
        """A model may have several templates, of which "tool_use" is for conversations with tools."""
        without, with_tools = (
            Capabilities.probe(self._run, with_tools=False),
            Capabilities.probe(self._run, with_tools=True),
        )
        found = call_format(with_tools.sample, tokenizer.added_token_ids, tool_format)
        self.call_format = form = found or HERMES
        self.thought_style = ThoughtStyle.probe(self._run, "".join(sources.values()), reasoning_parser)
        own_way = with_tools.tools and found
        adapter = partial(TemplateAdapter, self._run, thoughts=self.thought_style)
        self._adapter = adapter(without, form, plain_tools=not own_way)
        self._tool_adapter = adapter(with_tools, form, plain_tools=False) if own_way else self._adapter
        self._controls = None if allow_control_tokens else ControlTokens(tokenizer, without.sample, with_tools.sample)

    @classmethod
    def configured(cls, tokenizer: Tokenizer, config: EngineConfig, **options: Any) -> Self:
        """With an engine's settings. `options` are the constructor's others."""
        today = date.fromisoformat(config.chat_template_date) if config.chat_template_date else None
        return cls(tokenizer, config.allow_control_tokens, today=today, **options)

    def render(self, conversation: Conversation) -> Prompt:
        try:
            if self._controls is None:
                text = self._adapt_and_run(conversation)
                return Prompt(text, text, lambda text, _, special: self.tokenizer.encode(text, special))
            text, masked = self._controls.render(conversation, self._adapt_and_run)
        except RecursionError:
            raise InputError("A message or a tool nests too deeply. Flatten it.") from None
        return Prompt(text, masked, self._controls.encoder.encode)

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

    def _adapt_and_run(self, conversation: Conversation) -> str:
        return self._run((self._tool_adapter if conversation.tools else self._adapter).adapt(conversation))

    def _run(self, conversation: Conversation) -> str:
        name = "tool_use" if conversation.tools and "tool_use" in self._sources else "default"
        try:
            return self.tokenizer.render_chat(
                [message.for_template() for message in conversation.messages],
                tools=[tool.definition for tool in conversation.tools] or None,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                chat_template=self._sources.get(name),
                **conversation.variables,
            )
        except InputError:
            if (tools := [completed(tool) for tool in conversation.tools]) == list(conversation.tools):
                raise
            return self._run(replace(conversation, tools=tools))
