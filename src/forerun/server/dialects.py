"""What the server does with the fields of other servers, which `forerun.compat.fields` lists.

One that would change the answer works under our name for it, or is refused by its own. Any other is accepted.
"""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from forerun.compat.fields import FIELDS, HOSTED_TOOLS, LACKED, SYNONYMS
from forerun.server.errors import ApiError

logger = logging.getLogger(__name__)

_SYNONYMS = SYNONYMS | {"format": "guided_json", "json_schema": "guided_json"}

_OF_SOME_ROUTES: dict[str, tuple[Any, ...]] = {
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "logprobs": (False,),
    "messages": ([],),
    "prompt": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}
"""Our fields that not every route has, with the values at which they change nothing."""

_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_MOST_NOTICES = 100
_noticed: set[tuple[str, str]] = set()


def in_our_words(body: Mapping[str, Any], declared: Collection[str]) -> dict[str, Any]:
    """A request to generate, without its nulls, with Ollama's `options` among its fields, and under our names.

    The names that its route has `declared` stay as they are.
    """
    options = body["options"] if isinstance(body.get("options"), dict) else {}
    fields: dict[str, Any] = {}
    given_as: dict[str, str] = {}
    for name, value in (*body.items(), *options.items()):
        if value is None or value is options or (name in ("ebnf", "format", "grammar", "regex") and value == ""):
            continue
        if name == "format" and value == "json":
            value = {"type": "object"}
        ours = name if name in declared else _SYNONYMS.get(name, name)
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
    for name, idle in _OF_SOME_ROUTES.items():
        if name in others and others[name] not in idle:
            route = "/v1/completions" if name in ("prompt", "echo") else "/v1/chat/completions"
            message = f"This route does not take {name}. Leave it out, or use {route}."
            raise ApiError(400, message, param=name, code="unsupported_parameter")


def judge(others: Mapping[str, Any]) -> None:
    """Refuse or let pass the fields of a request that its route does not read."""
    for name, field in LACKED.items():
        if name in others and others[name] not in field.idle:
            raise unsupported(name)
    notice_unknown(name for name in others if name not in FIELDS)


def notice_unknown(names: Iterable[str]) -> None:
    for name in islice(names, _MOST_NOTICES):
        _notice_once("Requests have the field %s, which this server does not know and ignores.", name)


def notice_verbosity(verbosity: str) -> str:
    """Agents send this hint on style to any model whose name they know."""
    if verbosity != "medium":
        _notice_once("Requests ask for the verbosity %s, which only OpenAI's models know. It has no effect.", verbosity)
    return verbosity


def is_hosted(tool: Any) -> bool:
    """Whether this is a tool that a vendor would run on its own servers, or a call or a result of one."""
    return isinstance(tool, dict) and isinstance(tool.get("type"), str) and tool["type"].startswith(HOSTED_TOOLS)


def without_hosted(tools: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Each other tool with its place. Agents offer hosted ones by default, and work without them."""
    for place, tool in enumerate(tools):
        if is_hosted(tool):
            _notice_once("Requests offer the hosted tool %s, which this server cannot run and drops.", tool["type"])
        else:
            yield place, tool


def _notice_once(message: str, name: str) -> None:
    if (message, name) not in _noticed and len(_noticed) < _MOST_NOTICES and re.fullmatch(r"[a-z0-9_]{1,40}", name):
        _noticed.add((message, name))
        logger.warning(message, name)


def unsupported(name: str) -> ApiError:
    instead = LACKED[name].instead if name in LACKED else None
    way_out = f"Leave it out, or use {instead}." if instead else "Leave it out."
    message = f"This server does not support {name}, which would change the answer. {way_out}"
    return ApiError(400, message, param=name, code="unsupported_parameter")
