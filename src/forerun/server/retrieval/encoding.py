"""Runs a request's inputs through an encoder, in small steps, so that requests take turns and one can be given up."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Self, TypeVar

import numpy as np
from fastapi import Request

from forerun.errors import InputError, PromptTooLongError
from forerun.server import limits
from forerun.server.errors import ApiError
from forerun.server.generation import Generations
from forerun.server.models.encoders import BATCH_TOKENS, Encoder, Input
from forerun.server.streaming import until_disconnect

_TOKENIZED_AT_ONCE = 16
_WAY_OUT = 'Shorten it, or send "truncate_prompt_tokens": -1 to have it cut.'

_Result = TypeVar("_Result")


class Encoding:
    """One request. `field` is what its body calls the inputs, and `cut_at` the length to which they may be cut."""

    def __init__(self, model: Encoder, generations: Generations, http: Request, field: str, cut_at: int | None) -> None:
        self._model, self._generations, self._http, self._field, self._cut_at = model, generations, http, field, cut_at
        self._began = time.perf_counter()
        self.tokens = 0

    def __enter__(self) -> Self:
        self._leaving = asyncio.create_task(until_disconnect(self._http.receive))
        return self

    def __exit__(self, *exception: object) -> None:
        self._leaving.cancel()

    def bounded(self, text: str, name: str) -> str:
        """A text that is far too long is cut or refused before the tokenizer spends seconds on it."""
        most = max(limits.MAX_PROMPT_BYTES, limits.PROMPT_BYTES_PER_TOKEN * self._model.max_model_len)
        if len(text) > most and not self._cut_at:
            raise self._too_long(name, f"{len(text)} characters")
        return text[:most]

    async def step(self, work: Callable[[], _Result]) -> _Result:
        if self._leaving.done():
            self._model.metrics.finished["abort"] += 1
            raise ApiError(400, "The connection closed before the answer was ready.")
        return await self._generations.run(work, self._model.thread)

    async def compute(self, inputs: Sequence[Input]) -> np.ndarray:
        """A row for each input. None is computed until all are known to fit."""
        lengths: list[int] = []
        for start in range(0, len(inputs), _TOKENIZED_AT_ONCE):
            some = inputs[start : start + _TOKENIZED_AT_ONCE]
            for length in await self.step(partial(self._model.count_tokens, some, self._cut_at)):
                self._check_length(f"{self._field}[{len(lengths)}]", length)
                lengths.append(length)
        rows: dict[int, np.ndarray] = {}
        for batch in _batches(lengths):
            computed = await self.step(partial(self._model.compute, [inputs[place] for place in batch], self._cut_at))
            if not np.isfinite(computed).all():
                raise ApiError(500, "The model's output is not finite. Its weights may be damaged.")
            rows.update(zip(batch, computed, strict=True))
        self.tokens, metrics = sum(lengths), self._model.metrics
        metrics.prompt_tokens += self.tokens
        metrics.finished["stop"] += 1
        metrics.latency.observe(time.perf_counter() - self._began)
        return np.stack([rows[place] for place in range(len(inputs))])

    def _check_length(self, name: str, length: int) -> None:
        if not length:
            raise InputError(f"{name} has no tokens. Leave it out.", param=self._field)
        if self._cut_at and length > self._cut_at:
            raise InputError(f"{name} cannot be cut to {self._cut_at} tokens. Allow more.", "truncate_prompt_tokens")
        if length > self._model.max_model_len:
            raise self._too_long(name, f"{length} tokens" + " with the query" * (self._field == "documents"))

    def _too_long(self, name: str, size: str) -> PromptTooLongError:
        context = f"This model's maximum context length is {self._model.max_model_len} tokens"
        return PromptTooLongError(f"{context}, but {name} has {size}. {_WAY_OUT}")


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """The inputs' places, longest first, so that each batch is padded little."""
    places = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    while places:
        size = max(BATCH_TOKENS // lengths[places[0]], 1)
        yield places[:size]
        del places[:size]
