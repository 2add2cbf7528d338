"""Delivers a generation to its client, as events or whole, and stops it if the client leaves."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from forerun.outputs import Update
from forerun.server import limits
from forerun.server.answers import Answer
from forerun.server.errors import ApiError, unexpected
from forerun.server.generation import Generation
from forerun.server.job import Job
from forerun.server.protocol import Json
from forerun.server.wire import LongJsonResponse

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
        stream: bool,
        open_generation: Callable[[], Generation],
        prepare: Callable[[], Job],
        new_answer: Callable[[Job], Answer],
    ) -> None:
        super().__init__()
        self._is_stream = stream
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
        if not self._is_stream:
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

        def spelled(chunks: list[Json], is_long: bool = False) -> bytes:
            return b"".join(answer.spell(chunk, is_long) for chunk in chunks)

        def long_events(index: int, update: Update) -> bytes:
            return spelled(answer.chunks(index, update), is_long=True)

        await write(spelled(answer.opening()))
        try:
            async for index, update in generation.updates():
                if update.prompt_logprobs:  # the one kind of update that grows with the request
                    await write(await asyncio.to_thread(long_events, index, update))
                else:
                    await write(spelled(answer.chunks(index, update)))
            ending = answer.closing()
        except ApiError as error:
            ending = answer.failure(error)
        except OSError:  # The client has stalled or left.
            raise
        except Exception:
            logger.exception("A stream failed.")
            ending = answer.failure(unexpected())
        await write(spelled(ending) + answer.END_OF_STREAM, more=False)


async def _until_disconnect(receive: Receive) -> None:
    with suppress(OSError):
        while (await receive())["type"] != "http.disconnect":
            pass
