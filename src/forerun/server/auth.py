"""The API key, which admits a request and gives it its scope."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette import types as asgi
from starlette.datastructures import Headers
from starlette.requests import HTTPConnection

from forerun.config.scope import NO_SCOPE, Scope
from forerun.server import page
from forerun.server.errors import ApiError

_SCOPE = "forerun.scope"
_UNGUARDED = {"/health", "", *page.FILES}  # The bare root path is redirected to the page.


def scope_of(request: HTTPConnection) -> Scope:
    """That of the request's API key."""
    return request.get(_SCOPE, NO_SCOPE)


class RequireApiKey:
    """Guards every path but /health and the page's files, before any of the body is read."""

    def __init__(self, app: asgi.ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Digests have one length, so comparing them does not reveal even a key's length.
        self._digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]

    async def __call__(self, request: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        unguarded = (root + path for root in ("", request.get("root_path", "")) for path in _UNGUARDED)
        if request["type"] == "lifespan" or request["path"] in unguarded:
            await self._app(request, receive, send)
        elif digest := self._accepted(Headers(scope=request)):
            request[_SCOPE] = Scope(key=digest)
            await self._app(request, receive, send)
        else:
            message = (
                "The API key is missing or wrong. Send it in the header Authorization: Bearer KEY, or in x-api-key."
            )
            refusal = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            await refusal.response(request["path"])(request, receive, send)

    def _accepted(self, headers: Headers) -> bytes | None:
        """The digest of the first key in these headers that is one of the server's."""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = [key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        offered = [hashlib.sha256(each.strip(" ").encode("latin-1")).digest() for each in keys]
        matches = [digest for each in offered for digest in self._digests if hmac.compare_digest(each, digest)]
        return matches[0] if matches else None
