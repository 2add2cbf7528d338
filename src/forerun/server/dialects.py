"""The fields of other servers: OpenAI, vLLM, SGLang, llama.cpp and Ollama.

One that would change the answer works under our name for it, or is refused by its own. Any other is accepted.
"""

import logging
import re
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from forerun.config.foreign import LACKED, SYNONYMS
from forerun.server.errors import ApiError

logger = logging.getLogger(__name__)

_SYNONYMS = SYNONYMS | {"format": "guided_json", "json_schema": "guided_json"}

_OF_ONE_ROUTE: dict[str, tuple[Any, ...]] = {
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "messages": ([],),
    "prompt": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}
"""Fields that only chat has, or only completions, with the values at which they change nothing."""

_INSTEAD = {
    "functions": "tools",
    "n_probs": "logprobs",
    "prompt_logprobs": "echo with logprobs",
    **dict.fromkeys(("enable_thinking", "think", "thinking", "reasoning"), "reasoning_effort in a chat"),
}
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_BOOKKEEPING = frozenset(
    {"client_metadata", "metadata", "prompt_cache_key", "safety_identifier", "service_tier", "store", "user"}
)
_MOST_NOTICES = 100
_noticed: set[str] = set()


def in_our_words(body: Mapping[str, Any]) -> dict[str, Any]:
    """A request to generate, without its nulls, with Ollama's `options` among its fields, and under our names."""
    options = body["options"] if isinstance(body.get("options"), dict) else {}
    fields: dict[str, Any] = {}
    given_as: dict[str, str] = {}
    for name, value in (*body.items(), *options.items()):
        if value is None or value is options or (name in ("ebnf", "format", "grammar", "regex") and value == ""):
            continue
        if name == "format" and value == "json":
            value = {"type": "object"}
        ours = _SYNONYMS.get(name, name)
        if fields.setdefault(ours, value) != value:
            message = f"{ours} is given twice with different values, as {given_as[ours]} and as {name}. Give one."
            raise ApiError(400, message, param=name)
        given_as[ours] = name
    if fields.get("seed") == -1:  # vLLM and llama.cpp draw one
        del fields["seed"]
    penalized = any(fields.get(name, idle) != idle for name, idle in _PENALTIES.items())
    if fields.pop("repeat_last_n", -1) != -1 and penalized:
        raise unsupported("repeat_last_n")
    return fields


def refuse_other_routes_fields(others: Mapping[str, Any]) -> None:
    for name, idle in _OF_ONE_ROUTE.items():
        if name in others and others[name] not in idle:
            route = "/v1/completions" if name == "prompt" else "/v1/chat/completions"
            raise ApiError(400, f"Only {route} takes {name}. Leave it out.", param=name, code="unsupported_parameter")


def judge(others: Mapping[str, Any]) -> None:
    """Refuse or let pass the fields of a request that its route does not read."""
    for name, idle in LACKED.items():
        if name in others and others[name] not in idle:
            raise unsupported(name)
    notice_unknown(name for name in others if name not in LACKED and name not in _BOOKKEEPING)


def notice_unknown(names: Iterable[str]) -> None:
    for name in islice(names, _MOST_NOTICES):
        if name not in _noticed and len(_noticed) < _MOST_NOTICES and re.fullmatch(r"[a-z0-9_]{1,40}", name):
            _noticed.add(name)
            logger.warning("Requests have the field %s, which this server does not know and ignores.", name)


def unsupported(name: str) -> ApiError:
    way_out = f"Leave it out, or use {_INSTEAD[name]}." if name in _INSTEAD else "Leave it out."
    message = f"This server does not support {name}, which would change the answer. {way_out}"
    return ApiError(400, message, param=name, code="unsupported_parameter")
