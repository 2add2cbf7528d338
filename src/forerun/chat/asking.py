"""From the messages of a command to the model's turn, with or without the chat template."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from forerun.chat.answer import AnswerReader
from forerun.chat.defaults import SamplingDefaults
from forerun.chat.readers import Expected
from forerun.chat.request import ChatRequest
from forerun.chat.template import ChatTemplate, Prompt
from forerun.chat.thoughts import Effort
from forerun.chat.turn import Turn, next_turn
from forerun.config import SamplingParams
from forerun.config.sampling import defaults_in
from forerun.errors import InputError

_ONLY_TEXT = Expected(openers=(), bare_openings=(), thoughts=None)


@dataclass(frozen=True, kw_only=True)
class Asking:
    """What a command asks for, beside its messages."""

    system: str | None = None
    raw: bool = False
    effort: Effort | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `SamplingParams` whose flags were typed."""

    @property
    def opening(self) -> list[dict[str, Any]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def defaults(self, generation_config: Mapping[str, Any]) -> SamplingDefaults:
        """The typed flags, over the model's own defaults."""
        return SamplingDefaults(defaults_in(generation_config), self.sampling)

    def turn(
        self,
        template: ChatTemplate,
        messages: list[dict[str, Any]],
        params: SamplingParams,
        options: Mapping[str, Any] | None = None,
    ) -> Turn:
        """`options` are a row's own arguments of `LLM.chat`. The messages have their system message already."""
        given = ({"reasoning_effort": self.effort} if self.effort else {}) | dict(options or {})
        if template.tokenizer.has_chat_template and not self.raw:
            return next_turn(template, ChatRequest.read(messages, params, **given))
        for name in sorted(given.keys() - {"think_first"}):
            raise InputError(f"{name} needs a chat template, and this prompt is continued as raw text.")
        tokens = template.encode(messages, self.raw)
        return Turn(Prompt("", "", lambda *_: tokens), params, None, partial(AnswerReader, _ONLY_TEXT, {}))
