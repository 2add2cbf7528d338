"""A row's settings as the APIs of OpenAI, vLLM, llama.cpp, Ollama and transformers spell them."""

from collections.abc import Mapping
from typing import Any

from forerun.config.fields import shown
from forerun.errors import InputError

_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "top_logprobs": "logprobs",
    "guided_json": "json_schema",
    "response_format": "json_schema",
    "structured_outputs": "json_schema",
}

_LACKED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "do_sample": (True,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_regex": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mirostat": (0,),
    "modalities": (["text"],),
    "n_probs": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "reasoning_effort": (),
    "repeat_last_n": (),
    "structural_tag": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
    "xtc_probability": (0,),
}
"""Settings that would change the answer and that a row cannot have, with the values at which they change nothing."""

FOREIGN_SETTINGS = (*_ALIASES, *_LACKED)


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
        case "structured_outputs", {"json": dict(schema), **rest} if not any(rest.values()):
            return schema
        case "structured_outputs", {"json_object": True, **rest} if not any(rest.values()):
            return {"type": "object"}
        case "structured_outputs", _:
            raise InputError(f'structured_outputs must be {{"json": ...}} with a schema, not {shown(value)}.')
    return value
