"""A server with OpenAI's API, as its client sees it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import httpx2

from forerun.errors import GenerationError, InputError

_CONNECT_SECONDS = 10
_SILENT_SECONDS = 1800  # the last of a large batch waits for all the others' prompts
_ERROR_CHARACTERS = 2000
_ENCODERS = ("embed", "rerank")


class Refusal(GenerationError):
    """The server found fault with the request, or lacks its route."""


class Endpoint:
    """`name` follows "the" in messages. The key is the value of the environment's `key_variable`, if it has one.

    It keeps no connection open between requests, so it need not be closed.
    """

    def __init__(self, name: str, address: str, key_variable: str) -> None:
        self._subject, self._key_variable = f"The {name}", key_variable
        try:
            url = httpx2.URL(address)
        except httpx2.InvalidURL as error:
            raise InputError(f"The {name} has a URL that cannot be read: {error}.") from None
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
            raise InputError(f"The {name} needs a URL such as http://127.0.0.1:8000/v1.")
        if url.userinfo or url.query:
            raise InputError(f"The URL of the {name} can have no login and no query. Put a key in {key_variable}.")
        key = os.environ.get(key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{key_variable} holds a character that no API key has. Copy the key again.")
        # A path may be the API's own, as /v1 is, or that of a server behind a proxy, as /llm is.
        path = url.path.rstrip("/")
        paths = [path] if path.endswith("/v1") else [f"{path}/v1", path] if path else ["/v1"]
        self._bases = [url.copy_with(path=each) for each in paths]
        self._client = httpx2.Client(
            base_url=self._bases[0],
            # Compression or a proxy would hold tokens back, and be timed as the server.
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            trust_env=False,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def models(self) -> list[str]:
        """At least one, and those that write text before any others. Call this first: it finds the server's routes."""
        for base in self._bases[1:]:
            with suppress(Refusal):
                return self._listed()
            self._client.base_url = base
        return self._listed()

    def _listed(self) -> list[str]:
        with self.request("/models") as response:
            cards = sorted(json.loads(response.read())["data"], key=lambda card: card.get("kind") in _ENCODERS)
            first, *others = [str(card["id"]) for card in cards]
            return [first, *others]

    def events(self, response: httpx2.Response) -> Iterator[dict[str, Any]]:
        for sent in httpx2.EventSource(response):
            if sent.data.strip() not in ("", "[DONE]"):
                event = json.loads(sent.data)
                if event.get("error"):
                    raise GenerationError(f"{self._subject} failed: {_cause(sent.data)}")
                yield event

    @contextmanager
    def request(self, route: str, body: Mapping[str, Any] | None = None) -> Iterator[httpx2.Response]:
        """Whatever goes wrong, also while the caller reads the response, becomes an error that names the server."""
        subject, url = self._subject, self._client.base_url.join(route.removeprefix("/"))
        method, patience = ("POST", _SILENT_SECONDS) if body else ("GET", _CONNECT_SECONDS)
        timeout = httpx2.Timeout(_CONNECT_SECONDS, read=patience)
        try:
            with self._client.stream(method, url, json=body, timeout=timeout) as response:
                if (status := response.status_code) in (401, 403):
                    raise InputError(f"{subject} wants an API key, or another one. Put it in {self._key_variable}.")
                if status != 200:
                    failure = Refusal if status in (400, 404, 405, 422) else GenerationError
                    cause = _cause(next(response.iter_text(_ERROR_CHARACTERS), ""))
                    raise failure(f"{subject} answered {url.path} with HTTP {status}: {cause}")
                yield response
        except InputError:
            raise
        except (httpx2.SSEError, ValueError, LookupError, TypeError, AttributeError) as error:
            message = f"{subject} answered {url.path} in a form that is not OpenAI's ({error!r:.200})."
            raise GenerationError(message) from None
        except httpx2.HTTPError as error:
            raise GenerationError(f"{subject} at {url.netloc.decode()} does not answer: {error}.") from None


def _cause(body: str) -> str:
    with suppress(ValueError, LookupError, TypeError):
        body = str(json.loads(body)["error"]["message"])
    return body[:300]
