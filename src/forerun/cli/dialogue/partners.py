"""The model's side of a conversation."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from forerun.chat.asking import Asking
from forerun.cli.answer import Answer

if TYPE_CHECKING:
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
    def answer(self, messages: list[Message], reply: Message) -> None:
        """Show the answer as it comes. `reply` gets its `content` and any `reasoning_content`, even after Ctrl-C."""


class LocalPartner(Partner):
    def __init__(self, llm: "LLM", asking: Asking, color: bool | None, stats: bool) -> None:
        self._llm, self._asking, self._color, self._stats = llm, asking, color, stats
        self._params = asking.defaults(llm.engine.generation_config).params({})
        self.remembers = llm.engine.tokenizer.has_chat_template
        self._new_answer([{"role": "user", "content": "Hello"}])  # A refused --system ends it here.

    @property
    def is_dead(self) -> bool:
        return self._llm.engine.failure is not None

    def answer(self, messages: list[Message], reply: Message) -> None:
        answer = self._new_answer(messages)
        try:
            answer.write(self._color)
            answer.report(self._stats)
        finally:
            [sample] = answer.output.outputs
            reply["content"] = sample.content
            if sample.reasoning:
                reply["reasoning_content"] = sample.reasoning

    def _new_answer(self, messages: list[Message]) -> Answer:
        asking = self._asking
        return Answer(self._llm, asking.turn(self._llm.template, [*asking.opening, *messages], self._params))
