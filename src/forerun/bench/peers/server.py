"""Any server that speaks OpenAI's protocol."""

import json
import logging
import secrets
import time
from collections.abc import Mapping, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from forerun.bench.mode import WARM_UP, Mode, Question, Reply, changed_settings
from forerun.bench.peers.endpoint import Endpoint, Refusal
from forerun.errors import GenerationError, InputError

logger = logging.getLogger("forerun.bench")

KEY_VARIABLE = "FORERUN_PEER_API_KEY"

_LONG_OPENING = 200  # characters
_LONGEST_BURST = 32  # tokens, which is more than one pass accepts
_STANDARD = ("temperature", "top_p", "max_tokens", "seed", "stop", "presence_penalty", "frequency_penalty")
_EXTRAS: dict[str, Any] = {"cache_prompt": False, "cache_salt": "0", "top_k": -1, "min_p": 0.0, "ignore_eos": False}
"""Fields that vLLM or llama.cpp read and that a strict server refuses, with harmless values to try them with."""


class ServerMode(Mode):
    """It asks for `model` if the server lists it, and else for the first that it lists."""

    def __init__(self, name: str, url: str, model: str) -> None:
        self._name = name
        self._endpoint = Endpoint(f"peer {name}", url, KEY_VARIABLE)
        listed = self._endpoint.models()
        self.model = model if model in listed else listed[0]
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

    def _accepts(self, fields: Mapping[str, Any], raw: bool) -> bool:
        route, prompt = _addressed([{"role": "user", "content": "A"}], raw)
        try:
            with self._endpoint.request(route, {"model": self.model, "max_tokens": 1, **prompt, **fields}) as response:
                response.read()
        except Refusal:
            return False
        return True

    def _ask(self, question: Question, extras: Mapping[str, Any]) -> Reply:
        settings = {name: getattr(question.params, name) for name in _STANDARD}
        settings |= changed_settings(question.params, {*_STANDARD, *extras}, self._name)
        body = {**extras, **{name: value for name, value in settings.items() if value is not None}}
        body |= {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        route, prompt = _addressed(question.messages, question.raw)
        asked, times, text, usage = time.perf_counter(), [], "", None
        with self._endpoint.request(route, body | prompt) as response:
            for event in self._endpoint.events(response):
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


def _addressed(messages: list[dict[str, Any]], raw: bool) -> tuple[str, dict[str, Any]]:
    """The route, and the field that holds the prompt."""
    return (
        ("/completions", {"prompt": messages[0]["content"]}) if raw else ("/chat/completions", {"messages": messages})
    )


def _share_an_opening(prompts: set[str]) -> bool:
    return len(prompts) > 1 and len({prompt[:_LONG_OPENING] for prompt in prompts}) == 1
