"""How answers are spelled as bytes."""

import json
from collections.abc import Iterator
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

END_OF_EVENTS = b"data: [DONE]\n\n"

_SLICE = 128  # members of a list that one call encodes
_DEPTH = 4  # of the longest lists: answer, choices, choice, logprobs
_WRITE_BYTES = 256 * 1024


def event(content: Any) -> bytes:
    """One server-sent event."""
    return b"data: " + _encode(content) + b"\n\n"


def long_event(content: Any) -> bytes:
    """The same bytes as `event`. Make it on a thread: others get their turns meanwhile."""
    return b"".join((b"data: ", *_pieces(content), b"\n\n"))


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _encode(content)


class LongJsonResponse(Response):
    """The same bytes as `JsonResponse`, encoded and sent in pieces. Make it on a thread."""

    def __init__(self, content: Any) -> None:
        self._writes = [bytearray()]
        for piece in _pieces(content):
            if len(self._writes[-1]) > _WRITE_BYTES:
                self._writes.append(bytearray())
            self._writes[-1] += piece
        super().__init__(headers={"content-length": str(sum(map(len, self._writes)))}, media_type="application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for write in self._writes:
            await send({"type": "http.response.body", "body": bytes(write), "more_body": write is not self._writes[-1]})


def _pieces(content: Any, depth: int = 0) -> Iterator[bytes]:
    """No other thread runs during a call of the encoder, so each call gets a short part."""
    if isinstance(content, list) and len(content) > _SLICE:
        for start in range(0, len(content), _SLICE):
            yield (b"," if start else b"[") + _encode(content[start : start + _SLICE])[1:-1]
        yield b"]"
    elif isinstance(content, list) and content and depth < _DEPTH:
        for place, member in enumerate(content):
            yield b"," if place else b"["
            yield from _pieces(member, depth + 1)
        yield b"]"
    elif isinstance(content, dict) and content and depth < _DEPTH:
        for place, (name, member) in enumerate(content.items()):
            yield (b"," if place else b"{") + _encode(name) + b":"
            yield from _pieces(member, depth + 1)
        yield b"}"
    else:
        yield _encode(content)


def _encode(content: Any) -> bytes:
    # ASCII only: some clients also split an event stream at U+2028 and U+0085.
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()
