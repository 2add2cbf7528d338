"""An engine in this process, as a mode of a benchmark."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from forerun.bench.mode import WARM_UP, Mode, Question, Reply
from forerun.chat.template import ChatTemplate
from forerun.errors import GenerationError, InputError
from forerun.llm import LLM


class EngineMode(Mode):
    """`settings` replace those of each question: with `speculate=False`, an `LLM` is its own baseline."""

    def __init__(self, llm: LLM, **settings: Any) -> None:
        self.llm = llm
        self._settings = settings

    def check(self, question: Question) -> None:
        engine = self.llm.engine
        tokens = fitting_prompt(self.llm.template, engine.info.max_model_len, question)
        engine.prepare(tokens, question.params, on_update=lambda _: None)

    def answer(self, questions: Sequence[Question]) -> list[Reply]:
        return self._generate([self._encode(question) for question in questions], questions)

    def warm_up(self) -> None:
        self._generate([self._encode(WARM_UP)[: max(1, self.llm.engine.info.max_model_len // 2)]], [WARM_UP])

    def _encode(self, question: Question) -> list[int]:
        return self.llm.template.encode(question.messages, question.raw)

    def _generate(self, prompts: list[list[int]], questions: Sequence[Question]) -> list[Reply]:
        params = [dataclasses.replace(question.params, **self._settings) for question in questions]
        self.llm.reset_prefix_cache()
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        for output in outputs:
            if output.error is not None:
                raise GenerationError(output.error)
        return [reply for output in outputs for reply in Reply.of(output)]


def fitting_prompt(template: ChatTemplate, context: int, question: Question) -> list[int]:
    tokens = template.encode(question.messages, question.raw)
    if len(tokens) >= context:
        raise InputError(
            f"It has {len(tokens):,} tokens, but the model's context holds {context:,}. Shorten or remove it."
        )
    return tokens
