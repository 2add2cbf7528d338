"""The model's side of a conversation."""

from abc import ABC, abstractmethod
from typing import Any

from forerun.chat.asking import Asking
from forerun.chat.turn import Turn
from forerun.cli.answer import Answer
from forerun.llm import LLM

Message = dict[str, Any]


class Partner(ABC):
    remembers = True
    """Whether it can be given earlier messages."""

    @property
    def is_dead(self) -> bool:
        """Whether no later message can be answered either."""
        return False

    @abstractmethod
    def check(self, asking: Asking) -> None:
        """Raise `InputError` if the model is known to refuse these settings."""

    @abstractmethod
    def spare_tokens(self, asking: Asking, messages: list[Message]) -> float:
        """What these messages leave of the context: negative if they overflow it, and infinite if that is unknown."""

    @abstractmethod
    def answer(self, asking: Asking, messages: list[Message], reply: Message) -> None:
        """Show the answer as it comes. `reply` gets its `content` and any `reasoning_content`, even after Ctrl-C."""


class LocalPartner(Partner):
    def __init__(self, llm: LLM, color: bool | None, stats: bool) -> None:
        self._llm, self._color, self._stats = llm, color, stats
        self.remembers = llm.engine.tokenizer.has_chat_template

    @property
    def is_dead(self) -> bool:
        return self._llm.engine.failure is not None

    def check(self, asking: Asking) -> None:
        self._turn(asking, [*asking.opening, {"role": "user", "content": "Hello"}])

    def spare_tokens(self, asking: Asking, messages: list[Message]) -> float:
        return self._llm.engine.info.max_model_len - len(self._turn(asking, messages).prompt.tokens())

    def answer(self, asking: Asking, messages: list[Message], reply: Message) -> None:
        answer = Answer(self._llm, self._turn(asking, messages))
        try:
            answer.write(self._color)
            answer.report(self._stats)
        finally:
            [sample] = answer.output.outputs
            reply["content"] = sample.content
            if sample.reasoning:
                reply["reasoning_content"] = sample.reasoning

    def _turn(self, asking: Asking, messages: list[Message]) -> Turn:
        params = asking.defaults(self._llm.engine.generation_config).params({})
        return asking.turn(self._llm.template, messages, params)
