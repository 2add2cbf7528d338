"""Reads a request's body within the limits, and parses and validates it off the event loop."""

import json
import re
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar, get_type_hints

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect

from forerun.config.validation import fault_in
from forerun.server import limits
from forerun.server.errors import ApiError

_NOT_AN_OBJECT = "The body must be a JSON object, sent with Content-Type: application/json."
_JSON_TYPE = re.compile(r"application/([^;]*\+)?json *(;|$)", re.IGNORECASE)
_MALFORMED = "JSON is malformed: "
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
_OPENING = ord("[")

_Model = TypeVar("_Model", bound=BaseModel)


class BoundedRoute(APIRoute):
    """A route whose body is its endpoint's argument `request`. FastAPI would validate that on the event loop.

    An endpoint that also has an argument `http` gets the HTTP request there.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        arguments = get_type_hints(self.endpoint)
        if (kind := arguments.get("request")) is None:
            return super().get_route_handler()
        adapter: TypeAdapter[Any] = TypeAdapter(kind)

        async def handle(request: Request) -> Response:
            body = await _read(request)
            if not body or not _JSON_TYPE.match(request.headers.get("content-type", "")):
                raise ApiError(400, _NOT_AN_OBJECT)
            checked = await request.app.state.generations.run(partial(_validate, adapter, body))
            return await (self.endpoint(checked, request) if "http" in arguments else self.endpoint(checked))

        return handle


def parse_json(text: str | bytes | bytearray, subject: str = "The body") -> Any:
    """Strict JSON: finite numbers, valid Unicode, and bounded nesting and counts."""
    try:
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text))
        _check_size(text, subject)
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError) as error:
        rules = "Numbers must be finite (no NaN or Infinity), and text may have no lone surrogate."
        raise ApiError(400, f"{subject} is not valid JSON: {str(error).removeprefix(_MALFORMED)}. {rules}") from None


def _check_size(text: str, subject: str) -> None:
    """Count what the parser would build. No other thread runs while it does, so the counts bound that pause.

    Parsers have no such limits, and to count a streaming parser's events takes several times as long.
    """
    text = text.replace("\\\\", "_").replace('\\"', "_")
    parts = text.count('"') // 2
    if parts <= limits.MAX_PARTS:
        between_strings = "".join(text.split('"')[::2])
        brackets = between_strings.encode().translate(_AS_SQUARE, _NOT_BRACKETS)
        parts += brackets.count(b"[")
    if parts > limits.MAX_PARTS:
        message = f"{subject} has more strings, arrays and objects than the limit of {limits.MAX_PARTS:,}. Send less."
        raise ApiError(400, message)
    if between_strings.count(",") >= limits.MAX_VALUES:
        raise ApiError(400, f"{subject} has more values than the limit of {limits.MAX_VALUES:,}. Send less.")
    # The parser gives up at the first closing bracket too many, so those after it do not matter.
    depths = accumulate(1 if bracket == _OPENING else -1 for bracket in brackets[: 2 * parts])
    if max(depths, default=0) > limits.MAX_NESTING:
        raise ApiError(400, f"{subject} nests deeper than the limit of {limits.MAX_NESTING} levels. Flatten it.")


async def _read(request: Request) -> bytearray:
    too_large = ApiError(413, f"The body is larger than the limit of {limits.MAX_BODY_BYTES:,} bytes. Send less.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limits.MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > limits.MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "The connection closed before the whole body had come.") from None
    return body


def _validate(adapter: TypeAdapter[Any], body: bytearray) -> Any:
    try:
        return adapter.validate_python(parse_json(body))
    except ValidationError as error:
        raise _refusal(error, "") from None


def validated(kind: type[_Model], given: Any, where: str = "") -> _Model:
    """A part of a body, whose path is `where`."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise _refusal(error, where) from None


def _refusal(error: ValidationError, where: str) -> ApiError:
    path, fault = fault_in(error, where)
    return ApiError(400, f"{path}: {fault}.", param=path) if path else ApiError(400, _NOT_AN_OBJECT)
