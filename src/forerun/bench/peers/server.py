"""Any server that speaks OpenAI's protocol."""

import json
import logging
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from typing import Any

import httpx2

from forerun.bench.mode import WARM_UP, Mode, Question, Reply, changed_settings
from forerun.errors import GenerationError, InputError

logger = logging.getLogger("forerun.bench")

KEY_VARIABLE = "FORERUN_PEER_API_KEY"

_CONNECT_SECONDS = 10
_SILENT_SECONDS = 1800  # the last of a large batch waits for all the others' prompts
_LONG_OPENING = 200  # characters
_LONGEST_BURST = 32  # tokens, which is more than one pass accepts
_STANDARD = ("temperature", "top_p", "max_tokens", "seed", "stop", "presence_penalty", "frequency_penalty")
_EXTRAS: dict[str, Any] = {"cache_prompt": False, "cache_salt": "0", "top_k": -1, "min_p": 0.0, "ignore_eos": False}
"""Fields that vLLM or llama.cpp read and that a strict server refuses, with harmless values to try them with."""


class _Refusal(GenerationError):
    """The server found fault with the request, or lacks its route."""


class ServerMode(Mode):
    """It asks for `model` if the server lists it, and else for the first that it lists."""

    def __init__(self, name: str, url: str, model: str) -> None:
        self._name = name
        self._client = _client(name, url)
        self.model = self._choose_model(model)
        self._completes = self._accepts({}, raw=True)
        self._extras = {name: value for name, value in _EXTRAS.items() if self._accepts({name: value}, self._completes)}
        self._seen: set[str] = set()
        self._warnings: set[str] = set()

    def check(self, question: Question) -> None:
        changed_settings(question.params, {*_STANDARD, *self._extras}, self._name)
        if question.raw and not self._completes:
            raise InputError(f"The peer {self._name} takes only chats, so it cannot continue raw text. Leave it out.")

    def answer(self, questions: Sequence[Question]) -> list[Reply]:
        # A batch's prompts may share their work, as Forerun's do, unless an earlier run could have done it for them.
        prompts = {json.dumps(question.messages) for question in questions}
        cold = {"cache_salt": secrets.token_hex(16), "cache_prompt": len(questions) > 1 and not prompts & self._seen}
        self._seen |= prompts
        extras = self._extras | {name: value for name, value in cold.items() if name in self._extras}
        with ThreadPool(len(questions)) as clients:  # whose threads are daemons: Ctrl-C waits for no silent peer
            replies = list(clients.imap(lambda question: self._ask(question, extras), questions))
        cached = [reply.cached_tokens for reply in replies]
        if min(cached):
            self._warn("found prompts in its cache, which flatters its first tokens. Turn off its prefix cache.")
        if extras.get("cache_prompt") is False and not max(cached) and _share_an_opening(prompts):
            self._warn(
                "was told not to use its cache on prompts that it has seen, so unlike Forerun it may have read their "
                "common opening once for each. For a fair batch, give --repeats 1 --temperatures none --clients none."
            )
        return replies

    def warm_up(self) -> None:
        self._ask(WARM_UP._replace(raw=self._completes), self._extras)

    def _warn(self, finding: str) -> None:
        if finding not in self._warnings:
            self._warnings.add(finding)
            logger.warning("The peer %s %s", self._name, finding)

    def _choose_model(self, wanted: str) -> str:
        with self._request("/models") as response:
            listed = [each["id"] for each in json.loads(response.read())["data"]]
            return wanted if wanted in listed else listed[0]

    def _accepts(self, fields: Mapping[str, Any], raw: bool) -> bool:
        route, prompt = _addressed([{"role": "user", "content": "A"}], raw)
        try:
            with self._request(route, {"model": self.model, "max_tokens": 1, **prompt, **fields}) as response:
                response.read()
        except _Refusal:
            return False
        return True

    def _ask(self, question: Question, extras: Mapping[str, Any]) -> Reply:
        settings = {name: getattr(question.params, name) for name in _STANDARD}
        settings |= changed_settings(question.params, {*_STANDARD, *extras}, self._name)
        body = {**extras, **{name: value for name, value in settings.items() if value is not None}}
        body |= {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        route, prompt = _addressed(question.messages, question.raw)
        asked, times, text, usage = time.perf_counter(), [], "", None
        with self._request(route, body | prompt) as response:
            for event in self._events(response):
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {}
                    piece = choice.get("text") or delta.get("content") or ""
                    if piece or delta.get("reasoning_content") or choice.get("finish_reason"):
                        times.append(time.perf_counter())
                        text += piece
            if not usage or not times:
                raise GenerationError(f"The peer {self._name} ended a stream without an answer or without its usage.")
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            counts = int(usage["completion_tokens"]), int(usage["prompt_tokens"])
            if len(times) <= 2 and counts[0] > _LONGEST_BURST:
                self._warn("sent a whole answer at once, so only its figures that include the prompts mean anything.")
            return Reply(text, *counts, asked, times[0], times[-1], int(cached))

    def _events(self, response: httpx2.Response) -> Iterator[dict[str, Any]]:
        for sent in httpx2.EventSource(response):
            if sent.data.strip() not in ("", "[DONE]"):
                event = json.loads(sent.data)
                if event.get("error"):
                    raise GenerationError(f"The peer {self._name} failed: {str(event['error'])[:300]}")
                yield event

    @contextmanager
    def _request(self, route: str, body: Mapping[str, Any] | None = None) -> Iterator[httpx2.Response]:
        """Whatever goes wrong, also while the caller reads the response, becomes an error that names the peer."""
        peer, url = f"The peer {self._name}", self._client.base_url.join(route.removeprefix("/"))
        method, patience = ("POST", _SILENT_SECONDS) if body else ("GET", _CONNECT_SECONDS)
        timeout = httpx2.Timeout(_CONNECT_SECONDS, read=patience)
        try:
            with self._client.stream(method, url, json=body, timeout=timeout) as response:
                if (status := response.status_code) in (401, 403):
                    raise InputError(f"{peer} wants an API key, or another one. Put it in {KEY_VARIABLE}.")
                if status != 200:
                    failure = _Refusal if status in (400, 404, 405, 422) else GenerationError
                    raise failure(f"{peer} answered {url.path} with HTTP {status}: {next(response.iter_text(300), '')}")
                yield response
        except InputError:
            raise
        except (httpx2.SSEError, ValueError, LookupError, TypeError, AttributeError) as error:
            message = f"{peer} answered {url.path} in a form that is not OpenAI's ({error!r:.200})."
            raise GenerationError(message) from None
        except httpx2.HTTPError as error:
            raise GenerationError(f"{peer} at {url.netloc.decode()} does not answer: {error}.") from None


def _client(name: str, address: str) -> httpx2.Client:
    """It keeps no connection open between requests, so it need not be closed."""
    try:
        url = httpx2.URL(address)
    except httpx2.InvalidURL as error:
        raise InputError(f"The peer {name} has a URL that cannot be read: {error}.") from None
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise InputError(f"The peer {name} needs a URL such as http://127.0.0.1:8000/v1.")
    if url.userinfo or url.query:
        raise InputError(f"The URL of the peer {name} can have no login and no query. Put a key in {KEY_VARIABLE}.")
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} holds a character that no API key has. Copy the key again.")
    return httpx2.Client(
        base_url=url if url.path.strip("/") else url.copy_with(path="/v1"),
        # Compression or a proxy would hold tokens back, and be timed as the peer.
        headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
        trust_env=False,
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
    )


def _addressed(messages: list[dict[str, Any]], raw: bool) -> tuple[str, dict[str, Any]]:
    """The route, and the field that holds the prompt."""
    return (
        ("/completions", {"prompt": messages[0]["content"]}) if raw else ("/chat/completions", {"messages": messages})
    )


def _share_an_opening(prompts: set[str]) -> bool:
    return len(prompts) > 1 and len({prompt[:_LONG_OPENING] for prompt in prompts}) == 1
