"""A row's settings as the APIs of OpenAI, other servers and transformers spell them."""

from collections.abc import Mapping
from typing import Any

from forerun.compat.fields import GUIDED, LACKED, SYNONYMS
from forerun.errors import InputError, shown

_PATTERNS = GUIDED | {name: GUIDED[older] for name, older in SYNONYMS.items() if older in GUIDED}
_ALIASES = SYNONYMS | {
    **dict.fromkeys(_PATTERNS, "structured_outputs"),
    "top_logprobs": "logprobs",
    "guided_json": "json_schema",
    "response_format": "json_schema",
    "structured_outputs": "structured_outputs",
}

_OURS = ("prompt_logprobs", "system")
_DATA = ("audio", "context", "documents", "images", "input_ids", "raw", "reasoning", "template", "thinking")
"""In a file these are more often a data set's columns than settings, so they are skipped with a warning."""
_LACKED = {name: field.idle for name, field in LACKED.items() if name not in _OURS + _DATA} | {
    "add_generation_prompt": (True,),
    "add_special_tokens": (),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "do_sample": (True,),
    "echo": (False,),
    "parallel_tool_calls": (True,),
    "repeat_last_n": (-1,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}
"""Settings that would change the answer and that a row cannot have, with the values at which they change nothing."""

CHAT_OPTIONS = (
    "chat_template_kwargs",
    "parallel_tool_calls",
    "reasoning_effort",
    "thinking_token_budget",
    "tool_choice",
    "tools",
)
"""Arguments of `LLM.chat` that a job's row may have, and a benchmark's may not."""

TOKEN_LIMITS = ("max_tokens", *(name for name, ours in _ALIASES.items() if ours == "max_tokens"))
FOREIGN_SETTINGS = tuple(dict.fromkeys((*_ALIASES, *_LACKED, *CHAT_OPTIONS)))


def chat_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `CHAT_OPTIONS` among a row's settings, without those whose values change nothing."""
    idle = _LACKED | ({"tool_choice": ()} if settings.get("tools") else {"parallel_tool_calls": (True, False)})
    return {name: settings[name] for name in CHAT_OPTIONS if name in settings and settings[name] not in idle[name]}


def in_our_terms(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings as arguments of `SamplingParams`. One that has no equal there is refused by name."""
    if "top_logprobs" in settings and settings.get("logprobs") is True:  # OpenAI's switch and its count
        settings = {name: value for name, value in settings.items() if name != "logprobs"}
    ours: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for name, given in settings.items():
        if name in _LACKED:
            if given not in _LACKED[name]:
                raise InputError(f"A row cannot set {name}, which would change the answer. Remove or rename it.")
            continue
        if name in _PATTERNS and given == "":
            continue
        field, value = _ALIASES.get(name, name), _value(name, given)
        if field in ours and ours[field] != value:
            raise InputError(f"The row has both {spellings[field]} and {name}, and they differ. Keep one of them.")
        ours[field], spellings[field] = value, name
    return ours


def _value(name: str, value: Any) -> Any:
    match name, value:
        case _, -1 if _ALIASES.get(name, name) == "max_tokens":
            return None
        case "logprobs", bool():
            return 0 if value else None
        case "prediction", {"type": "content", "content": str(text)}:
            return text
        case "response_format", {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case "response_format", {"type": "json_object" | "text" as kind, **rest} if not any(rest.values()):
            return {"type": "object"} if kind == "json_object" else None
        case "response_format", _:
            raise InputError(
                'response_format must be {"type": "text"}, {"type": "json_object"} or '
                f'{{"type": "json_schema", "json_schema": {{"schema": ...}}}}, not {shown(value)}.'
            )
    return {_PATTERNS[name]: value} if name in _PATTERNS else value
