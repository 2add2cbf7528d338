"""What one request may ask for, and the reading of its body within those bounds."""

import json
import math
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from forerun.server.errors import ApiError

MAX_BODY_BYTES = 4 * 1024 * 1024
MAX_NESTING = 64
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_N = 16
MAX_SAMPLES = 128
"""Prompts times `n`."""
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024
"""In `logit_bias`, and in `stop_token_ids`. The engine's thread goes through them for each token and guess."""
MAX_PREDICTION_BYTES = 256 * 1024
"""For all of a request's samples together, since the engine's thread indexes the prediction for each."""
MAX_UNSENT_TOKENS = 8192
"""How far a reader may fall behind before its request is dropped."""
MAX_STALL_SECONDS = 60.0
"""How long a stream's reader may take no bytes at all."""


def parse_json(text: str | bytes, subject: str = "The body") -> Any:
    """Strict JSON: finite numbers, valid Unicode and bounded nesting."""
    too_deep = ApiError(400, f"{subject} nests deeper than the limit of {MAX_NESTING} levels. Flatten it.")
    try:
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ApiError(400, f"{subject} has a lone surrogate, which is not valid Unicode. Remove it.") from None
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"{subject} is not valid JSON: {error}.") from None
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for children in members for child in children if type(child) in (dict, list)]
    if level:
        raise too_deep
    return value


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError(f"{spelling[:30]} is not a finite number")
    return number


class _BoundedRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            too_large = ApiError(413, f"The body is larger than the limit of {MAX_BODY_BYTES:,} bytes. Send less.")
            declared = self.headers.get("content-length", "")
            if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
                raise too_large
            body = bytearray()
            async for piece in self.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
            self._body = bytes(body)
        return self._body

    async def json(self) -> Any:
        return parse_json(await self.body())


class BoundedRoute(APIRoute):
    """A route whose body is read within the limits."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handle(_BoundedRequest(request.scope, request.receive))

        return handle_bounded
