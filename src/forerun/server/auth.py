"""The API key."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.server.errors import ApiError


class RequireApiKey:
    """Guards every path but /health, before any of the body is read."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Digests have one length, so comparing them does not reveal even a key's length.
        self._digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unguarded = ("/health", scope.get("root_path", "") + "/health")
        if scope["type"] == "lifespan" or scope["path"] in unguarded or self._has_key(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it in the header Authorization: Bearer KEY, or in x-api-key."
        refusal = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        await refusal.response(scope["path"])(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = [key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        offered = [hashlib.sha256(each.strip(" ").encode("latin-1")).digest() for each in keys]
        matches = [hmac.compare_digest(each, digest) for each in offered for digest in self._digests]
        return any(matches)
