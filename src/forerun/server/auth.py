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
        message = "The API key is missing or wrong. Send it in the header Authorization: Bearer KEY."
        refusal = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        await refusal.response()(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        offered = hashlib.sha256(key.strip(" ").encode("latin-1")).digest()
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        return scheme.lower() == "bearer" and any(matches)
