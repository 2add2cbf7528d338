"""Delivers a generation to its client, as events or whole, and stops it if the client leaves."""

import asyncio
import logging
import time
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
from forerun.server.wire import JsonResponse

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
        leaving = asyncio.create_task(until_disconnect(receive))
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
            response = await asyncio.to_thread(JsonResponse, answer.whole())
            await response(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await self._stream(generation, answer, send)
        except TimeoutError:
            logger.warning("Dropped a stream whose client read nothing for %.0f seconds.", limits.MAX_STALL_SECONDS)

    async def _stream(self, generation: Generation, answer: Answer, send: Send) -> None:
        def spelled(chunks: list[Json]) -> bytes:
            return b"".join(map(answer.spell, chunks))

        def events(index: int, update: Update) -> bytes:
            return spelled(answer.chunks(index, update))

        writer = _Writer(send)
        await writer.write(spelled(answer.opening()))
        keeping_alive = asyncio.create_task(writer.keep_alive(answer.keep_alive))
        try:
            async for index, update in generation.updates():
                if update.prompt_logprobs:  # the one kind of update that grows with the request
                    await writer.write(await asyncio.to_thread(events, index, update))
                else:
                    await writer.write(events(index, update))
            ending = answer.closing()
        except ApiError as error:
            ending = answer.failure(error)
        except OSError:  # The client has stalled or left.
            raise
        except Exception:
            logger.exception("A stream failed.")
            ending = answer.failure(unexpected())
        finally:
            keeping_alive.cancel()
        await writer.write(spelled(ending) + answer.END_OF_STREAM, more=False)


class _Writer:
    """The body of one stream."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._last_write = time.monotonic()

    async def write(self, body: bytes, more: bool = True) -> None:
        if body:
            self._last_write = time.monotonic()
            async with asyncio.timeout(limits.MAX_STALL_SECONDS):
                await self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def keep_alive(self, filler: Callable[[], bytes]) -> None:
        """Fill each silence, as in the queue or over a long prompt, so that no client or proxy gives up."""
        with suppress(OSError):  # The stream's own next write meets it too.
            while True:
                if (left := self._last_write + limits.MAX_SILENT_SECONDS - time.monotonic()) > 0:
                    await asyncio.sleep(left)
                else:
                    await self.write(filler())


async def until_disconnect(receive: Receive) -> None:
    with suppress(OSError):
        while (await receive())["type"] != "http.disconnect":
            pass
