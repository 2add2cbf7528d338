"""A conversation as a prompt."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Literal, Self

from forerun.chat.adapter import TemplateAdapter
from forerun.chat.capabilities import Capabilities, Render
from forerun.chat.control import ControlTokens
from forerun.chat.conversation import Conversation, Message
from forerun.chat.formats import HERMES, ToolFormat, call_format
from forerun.chat.prefill import Prefill
from forerun.chat.renderer import Renderer
from forerun.chat.thoughts import ReasoningParser, ThoughtStyle
from forerun.chat.tool_schemas import SchemaAdapter
from forerun.config import EngineConfig
from forerun.errors import InputError
from forerun.text.tokenizer import Tokenizer

Stage = Literal["opening", "thoughts", "answer"]
"""At its opening, a turn may go on to thoughts or to its answer."""


@dataclass(frozen=True)
class Prompt:
    """A rendered conversation. Its text can be measured before the work of tokenizing it."""

    text: str
    _masked: str
    """As long as `text`, but it spells only the control tokens that count."""
    _encode: Callable[[str, str, bool], list[int]]
    ends_in: Stage = "opening"
    prefill: str = ""
    """The beginning of the answer, if the prompt ends with one."""

    def tokens(self, add_special_tokens: bool = False) -> list[int]:
        """The start token is the template's to write, by default. To encode `text` anew would trust what it spells."""
        return self._encode(self.text, self._masked, add_special_tokens)

    def count_tokens(self, part: slice) -> int:
        """How many tokens a part of `text` has on its own."""
        return len(self._encode(self.text[part], self._masked[part], False))

    def followed_by(self, trusted: str, ends_in: Stage) -> "Prompt":
        return replace(self, text=self.text + trusted, _masked=self._masked + trusted, ends_in=ends_in)

    def __add__(self, other: "Prompt") -> "Prompt":
        return replace(self, text=self.text + other.text, _masked=self._masked + other._masked)

    def cut_at(self, end: int) -> "Prompt":
        return replace(self, text=self.text[:end], _masked=self._masked[:end])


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
        run = Renderer(tokenizer, source, today)
        without, with_tools = (Capabilities.probe(run, with_tools=each) for each in (False, True))
        found = call_format(with_tools.sample, tokenizer.added_token_ids, tool_format)
        self.call_format = form = found or HERMES
        specials = {tokenizer.added_tokens[token] for token in tokenizer.special_tokens}
        self.thought_style = style = ThoughtStyle.probe(run, run.source, specials, reasoning_parser)
        self._schemas = SchemaAdapter(run) if with_tools.tools and found else None
        self._adapter = TemplateAdapter(run, without if self._schemas else without.without_tools(), form, style)
        self._tool_adapter = self._schemas and TemplateAdapter(self._schemas.render, with_tools, form, style)
        self._controls = None if allow_control_tokens else ControlTokens(tokenizer, without.sample, with_tools.sample)

    @classmethod
    def configured(cls, tokenizer: Tokenizer, config: EngineConfig, **options: Any) -> Self:
        """With an engine's settings. `options` are the constructor's others."""
        today = date.fromisoformat(config.chat_template_date) if config.chat_template_date else None
        return cls(tokenizer, config.allow_control_tokens, today=today, **options)

    def render(self, conversation: Conversation) -> Prompt:
        if conversation.continue_final_message:
            return self._continued(conversation)
        prompt, form = self._guarded(conversation, self._adapt_and_run), self.thought_style.format
        ending = prompt.text.rstrip()
        if ending.endswith(form.answer_head or form.closer):
            return replace(prompt, ends_in="answer")
        return replace(prompt, ends_in="thoughts") if ending.endswith(form.opener.rstrip()) else prompt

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

    def _continued(self, conversation: Conversation) -> Prompt:
        """The last message is added as it is, since templates trim texts, and move or close the thoughts in them."""
        messages = conversation.messages
        if messages[-1].role == "tool":
            raise InputError("continue_final_message cannot continue a tool's result. End with an assistant's message.")
        # The assistant's last turns may be joined, and calls would then follow the place where the prompt is cut.
        turn = max((place + 1 for place, each in enumerate(messages) if each.role != "assistant"), default=0)
        *earlier, last = [*messages[:turn], *map(self.call_format.in_text, messages[turn:])]
        prefill, form = Prefill.of(last, self.thought_style), self.thought_style.format
        whole = replace(conversation, continue_final_message=False)

        def own_words(text: str) -> Prompt:
            return self._guarded(Conversation([Message(last.role, text)]), lambda each: each.messages[0].text)

        if prefill.thoughts is None:
            mark = secrets.token_hex(16)
            prompt = self.render(replace(whole, messages=[*earlier, replace(last, text=mark, reasoning=None)]))
            if mark not in prompt.text:
                raise InputError("The chat template does not show the last message, so it cannot be continued.")
            prompt = prompt.cut_at(prompt.text.rindex(mark))
        else:
            prompt = self.render(replace(whole, messages=earlier or [Message("user", "")], add_generation_prompt=True))
            if block := re.search(
                rf"{re.escape(form.opener.rstrip())}\s*({re.escape(form.closer)}\s*)?\Z", prompt.text
            ):
                prompt = prompt.cut_at(block.start())
            prompt = prompt.followed_by(form.opener, "thoughts") + own_words(prefill.thoughts)
            if prefill.text is None:
                return prompt
            prompt = prompt.followed_by(form.closer + prefill.gap + form.answer_head, "answer")
        text = prefill.text or ""
        return replace(prompt + own_words(text), ends_in="answer", prefill=text if last.role == "assistant" else "")

    def _guarded(self, conversation: Conversation, render: Render) -> Prompt:
        """What `render` writes, with only its own control tokens."""
        try:
            if self._controls is None:
                text = render(conversation)
                return Prompt(text, text, lambda text, _, special: self.tokenizer.encode(text, special))
            return Prompt(*self._controls.render(conversation, render), self._controls.encode)
        except RecursionError:
            raise InputError("A message or a tool nests too deeply. Flatten it.") from None

    def _adapt_and_run(self, conversation: Conversation) -> str:
        if conversation.tools and self._schemas and self._tool_adapter:
            return self._tool_adapter.render(replace(conversation, tools=self._schemas.adapted(conversation.tools)))
        return self._adapter.render(conversation)
