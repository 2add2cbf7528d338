"""Keeps web pages away from a server that has no API key.

Any page that the operator opens can send requests to a loopback port. The browser then names the page in `Origin`.
A page can also point its own domain at 127.0.0.1 (DNS rebinding), and the browser then names that domain in `Host`.
"""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.errors import shown
from forerun.server.errors import ApiError


class RefuseForeignPages:
    """Admits this machine's own names and those that are listed, where "*" stands for any."""

    def __init__(self, app: ASGIApp, hosts: Collection[str], origins: Collection[str]) -> None:
        self._app = app
        self._hosts = {_name_in(f"//{host}") for host in hosts}
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (cause := self._objection(Headers(scope=scope))):
            await ApiError(403, cause, code="forbidden").response(scope["path"])(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        hosts = headers.getlist("host")
        for host in hosts:
            name = _name_in(f"//{host}")
            if not (_is_local(name) or name in self._hosts or "*" in self._hosts):
                return f"This server does not answer to the host {shown(host)}. Name it in --allowed-hosts."
        for origin in headers.getlist("origin"):
            is_listed = origin in self._origins or "*" in self._origins
            if not (is_listed or _is_local(_name_in(origin)) or origin.partition("://")[2] in hosts):
                return f"This server does not answer pages of {shown(origin)}. Name that origin in --allowed-origins."
        return None


def _name_in(url: str) -> str:
    """The host's name in lower case, without its port; empty if the URL is malformed."""
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
