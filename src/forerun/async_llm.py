"""The Python API for asyncio, under vLLM's names."""

import asyncio
import copy
import itertools
import os
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from forerun.compat.engine_args import EngineArgs
from forerun.compat.vllm import require_plain_request
from forerun.config import RequestOutputKind, SamplingParams
from forerun.config.sampling import checked_copy
from forerun.engine import Request
from forerun.errors import GenerationError
from forerun.llm import LLM
from forerun.outputs import RequestOutput, SpeculationStats, Update
from forerun.text.prompts import Prompt


class AsyncLLM:
    """`LLM` for asyncio, with the same arguments. `AsyncLLMEngine` is another name for it.

    Loading the model blocks the event loop. Requests do not, since the engine has its own thread.
    """

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        self._llm = LLM(model, **arguments)
        self.engine = self._llm.engine
        """As in `LLM`."""
        self._request_ids = itertools.count()
        self._open: dict[str, set[_Stream]] = {}
        self._closed = False

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        """Load a model with the settings of an `EngineArgs`."""
        return cls(**vars(engine_args))

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """An asynchronous generator of the `RequestOutput`s that `output_kind` asks for. Only the last is `finished`.

        The request starts when the first is asked for. Closing the generator, or cancelling its task, aborts it. A
        request that fails raises `GenerationError`.
        """
        require_plain_request(lora_request=lora_request, priority=priority)
        params = self._llm.get_default_sampling_params() if sampling_params is None else checked_copy(sampling_params)
        return self._generate(prompt, params, str(next(self._request_ids)) if request_id is None else request_id)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Abort one request or several, whose last outputs then have the `finish_reason` "abort".

        An id that is not open is passed over.
        """
        for each in [request_id] if isinstance(request_id, str) else request_id:
            for stream in list(self._open.get(each, ())):
                stream.abort()

    def get_tokenizer(self) -> Any:
        """As in `LLM`."""
        return self._llm.get_tokenizer()

    async def reset_prefix_cache(self) -> None:
        """As in `LLM`."""
        await asyncio.to_thread(self.engine.reset_prefix_cache)

    @property
    def errored(self) -> bool:
        """Whether the engine has died or been shut down, and so takes no more requests."""
        return self._closed or self.engine.failure is not None

    async def check_health(self) -> None:
        """Raise `GenerationError` if it has `errored`."""
        if self.errored:
            raise GenerationError(self.engine.failure or "This AsyncLLM is shut down. Create a new one.")

    def shutdown(self) -> None:
        """Abort open requests and free the models. It waits for the step that is under way."""
        self._closed = True
        self._llm.close()

    async def _generate(
        self, prompt: Prompt, params: SamplingParams, request_id: str
    ) -> AsyncGenerator[RequestOutput, None]:
        stream = _Stream()
        self._open.setdefault(request_id, set()).add(stream)
        try:
            prepared = await asyncio.to_thread(self._llm.prepare, prompt, params, stream.put)
            whole = prepared.new_output(request_id)
            self.engine.start([prepared.request])
            stream.follow(prepared.request)
            while not whole.finished:
                updates = await stream.take()
                for update in updates:
                    whole.add(update)
                if whole.error is not None:
                    raise GenerationError(whole.error)
                if params.output_kind is RequestOutputKind.DELTA:
                    yield _news(whole, updates)
                elif whole.finished or params.output_kind is RequestOutputKind.CUMULATIVE:
                    yield _snapshot(whole)
        finally:
            stream.abort()
            self._open[request_id].discard(stream)
            if not self._open[request_id]:
                del self._open[request_id]


class _Stream:
    """One request's updates, on their way from the engine's thread to an event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._updates: asyncio.Queue[Update] = asyncio.Queue()
        self._request: Request | None = None
        self._aborted = False

    def put(self, update: Update) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._updates.put_nowait, update)

    async def take(self) -> list[Update]:
        """All that has come, so that a slow reader gets fewer outputs and not a backlog."""
        first = await self._updates.get()
        return [first, *(self._updates.get_nowait() for _ in range(self._updates.qsize()))]

    def follow(self, request: Request) -> None:
        self._request = request
        if self._aborted:  # while it was being prepared
            request.abort()

    def abort(self) -> None:
        self._aborted = True
        if self._request is not None:
            self._request.abort()


def _snapshot(whole: RequestOutput) -> RequestOutput:
    """A copy that later updates leave as it is."""
    samples = [replace(each, token_ids=each.token_ids[:], logprobs=copy.copy(each.logprobs)) for each in whole.outputs]
    return replace(
        whole, outputs=samples, speculation=whole.speculation + SpeculationStats(), metrics=replace(whole.metrics)
    )


def _news(whole: RequestOutput, updates: list[Update]) -> RequestOutput:
    """What `updates` added, for only the samples that they are about."""
    news = RequestOutput.start(whole.prompt_token_ids, len(whole.outputs), whole.prompt, whole.request_id)
    for update in updates:
        news.add(update)
    samples = [
        replace(news.outputs[index], cumulative_logprob=whole.outputs[index].cumulative_logprob)
        for index in sorted({update.index for update in updates})
    ]
    news.finished, news.num_cached_tokens = whole.finished, whole.num_cached_tokens
    return replace(news, outputs=samples, metrics=replace(whole.metrics))
