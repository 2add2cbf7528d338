"""What a request may ask of one loaded model."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from forerun.config import SamplingParams
from forerun.errors import InputError, PromptTooLongError, shown
from forerun.paging.layout import PAGE_SLOTS


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    context: int
    pages: int
    max_logprobs: int
    native_context: int
    """The model's own, before `max_model_len` or a small cache shortened it."""

    def checked_prompt(self, token_ids: Iterable[Any], params: SamplingParams) -> list[int]:
        """The prompt as a list of its own. It must leave room for a token, unless it is only to be scored."""
        if isinstance(token_ids, list):
            self.check_length(len(token_ids), params)  # before any work on each token
        prompt = _whole_numbers(token_ids)
        if not prompt:
            raise InputError("The prompt is empty, or has no text that this model has tokens for. Give it some text.")
        self.check_length(len(prompt), params)
        if min(prompt) < 0 or max(prompt) >= self.vocab_size:
            self._check_ids("The prompt", prompt)
        return prompt

    def check_params(self, params: SamplingParams) -> None:
        if params.thinking_token_budget is not None:
            raise InputError("thinking_token_budget needs a chat template to find the thoughts. Use it with LLM.chat.")
        self._check_ids("logit_bias", params.logit_bias or ())
        self._check_ids("stop_token_ids", params.stop_token_ids or ())
        for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
            if (count or 0) > self.vocab_size:
                raise InputError(f"{name} is {shown(count)}, but the vocabulary has only {self.vocab_size:,} tokens.")
            if (count or 0) > self.max_logprobs:
                raise InputError(f"{name} is {count}, but max_logprobs is {self.max_logprobs}. Ask for fewer.")

    def max_length(self, prompt_length: int, params: SamplingParams) -> int:
        """The length at which a sample ends with "length"."""
        room = min(self.context, self.pages * PAGE_SLOTS)
        return room if params.max_tokens is None else min(room, prompt_length + params.max_tokens)

    def check_length(self, length: int, params: SamplingParams) -> None:
        needed = length + (params.max_tokens != 0)
        slots = self.pages * PAGE_SLOTS
        if needed <= min(self.context, slots):
            return
        if needed > self.native_context:
            way_out = "choose a model with a longer context"
        elif needed > self.context and self.context != slots:
            way_out = "raise max_model_len"
        else:
            way_out = "enlarge the cache with gpu_memory_utilization or num_gpu_blocks_override"
        # OpenAI's words, with no comma in a number: clients look for them, and read the numbers, to shorten a prompt.
        raise PromptTooLongError(
            f"This model's maximum context length is {min(self.context, slots)} tokens, the answer included, but the "
            f"prompt has {length} tokens. Shorten the prompt or {way_out}."
        )

    def _check_ids(self, owner: str, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise InputError(
                    f"{owner} has the token id {shown(token)}, but the vocabulary's ids run from 0 to "
                    f"{self.vocab_size - 1:,}."
                )


def _whole_numbers(token_ids: Iterable[Any]) -> list[int]:
    try:
        given = list(token_ids)
        if not isinstance(token_ids, bytes) and bool not in set(map(type, given)):
            return list(map(operator.index, given))
    except TypeError:
        pass
    raise InputError(f"A prompt must be text or a list of token ids, not {shown(token_ids)}.")
