"""Delivers a generation to its client, as events or whole, and stops it if the client leaves."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from forerun.outputs import Update
from forerun.server import limits
from forerun.server.answers import Answer
from forerun.server.errors import ApiError
from forerun.server.generation import Generation
from forerun.server.prompts import Job
from forerun.server.protocol import GenerationRequest
from forerun.server.wire import END_OF_EVENTS, LongJsonResponse, event, long_event

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]


class Delivery(Response):
    """A generation's whole life as one response, so that every way out of it closes the generation.

    Nothing is sent until the engine has taken the request: a bad one gets its HTTP status, even if it asks to stream.
    """

    def __init__(
        self,
        request: GenerationRequest,
        open_generation: Callable[[], Generation],
        prepare: Callable[[], Job],
        new_answer: Callable[[Job], Answer],
    ) -> None:
        super().__init__()
        self._request = request
        self._open_generation = open_generation
        self._prepare = prepare
        self._new_answer = new_answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._open_generation()
        delivering = asyncio.create_task(self._deliver(generation, scope, receive, send))
        leaving = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait((delivering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if delivering.done():
                delivering.result()
        finally:
            generation.close()
            delivering.cancel()
            leaving.cancel()

    async def _deliver(self, generation: Generation, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._new_answer(await generation.start(self._prepare))
        if not self._request.stream:
            async for index, update in generation.updates():
                if update.prompt_logprobs:
                    await asyncio.to_thread(answer.gather, index, update)
                else:
                    answer.gather(index, update)
            response = await asyncio.to_thread(LongJsonResponse, answer.whole())
            await response(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await self._stream(generation, answer, send)
        except TimeoutError:
            logger.warning("Dropped a stream whose client read nothing for %.0f seconds.", limits.MAX_STALL_SECONDS)

    async def _stream(self, generation: Generation, answer: Answer, send: Send) -> None:
        async def write(body: bytes, more: bool = True) -> None:
            if body:
                async with asyncio.timeout(limits.MAX_STALL_SECONDS):
                    await send({"type": "http.response.body", "body": body, "more_body": more})

        def events(index: int, update: Update, encode: Callable[[Any], bytes]) -> bytes:
            return b"".join(encode(chunk | no_usage) for chunk in answer.chunks(index, update))

        include_usage = self._request.stream_options.include_usage
        no_usage = {"usage": None} if include_usage else {}
        await write(b"".join(event(chunk | no_usage) for chunk in answer.opening()))
        try:
            async for index, update in generation.updates():
                if update.prompt_logprobs:  # the one kind of update that grows with the request
                    await write(await asyncio.to_thread(events, index, update, long_event))
                else:
                    await write(events(index, update, event))
            ending = event(answer.usage_chunk()) if include_usage else b""
        except ApiError as error:
            ending = event(error.body())
        await write(ending + END_OF_EVENTS, more=False)


async def _until_disconnect(receive: Receive) -> None:
    with suppress(OSError):
        while (await receive())["type"] != "http.disconnect":
            pass
