"""Reads a `vllm serve` command line as one of ours."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from forerun.cli.flags import json_object
from forerun.cli.terminal import notice
from forerun.compat.vllm import LIST_FLAGS, SHORT_FLAGS, VLLM_FLAGS
from forerun.config.counts import read_count
from forerun.config.engine import DTYPE_ALIASES
from forerun.config.validation import require_idle
from forerun.errors import InputError

_IDLE = {flag: argument for flag, argument in VLLM_FLAGS.items() if not argument.speculative_key}
_IDLE_SWITCHES = {flag for flag, argument in _IDLE.items() if argument.kind is bool}
_OBJECTS = ("--default-chat-template-kwargs", "--hf-overrides", "--override-generation-config", "--speculative-config")
_KEYS = {
    flag: f"--speculative-config.{argument.speculative_key}"
    for flag, argument in VLLM_FLAGS.items()
    if argument.speculative_key
}


def translate(arguments: Sequence[str]) -> list[str]:
    """Respell what vLLM spells otherwise, and drop with a notice the flags that change nothing here."""
    rest = [part for argument in _with_keys_gathered(arguments) for part in _split(argument)]
    ours: list[str] = []
    has_file = any(argument.partition("=")[0] == "--config" for argument in rest)
    model_is_first = bool(rest) and not rest[0].startswith("-")
    while rest:
        flag = rest.pop(0)
        if (switch := flag.replace("--no-", "--", 1)) in _IDLE_SWITCHES:
            _drop(switch, switch == flag)
        elif flag in _IDLE:
            _drop(flag, _parsed(_value(flag, rest)))
        elif flag == "--hf-token" and (not rest or rest[0].startswith("-")):
            notice("--hf-token has no effect without a value: the stored login is always used.")
        elif flag == "--model":
            ours.append(_value(flag, rest))
            model_is_first = True
        elif flag == "--dtype":
            value = _value(flag, rest)
            ours += [flag, DTYPE_ALIASES.get(value, value)]
        elif flag in LIST_FLAGS:
            ours += [flag, _value(flag, rest)]
            while (model_is_first or (has_file and flag != "--api-key")) and rest and not rest[0].startswith("-"):
                ours += [flag, rest.pop(0)]
        else:
            ours.append(flag)
    return ours


def _drop(flag: str, value: Any) -> None:
    argument = _IDLE[flag]
    if argument.allowed is not None:
        require_idle(flag, value, argument.allowed, argument.reason)
    notice(f"{flag} has no effect here: {argument.reason}.")


def _with_keys_gathered(arguments: Sequence[str]) -> list[str]:
    """`--a.b.c 1` as `--a '{"b": {"c": 1}}'`, joined with the other keys of `--a`. `--a.b+ x,y` adds to a list."""
    rest, others = list(arguments), []
    objects: dict[str, dict[str, Any]] = {}
    while rest:
        name, equals, text = (argument := rest.pop(0)).partition("=")
        flag, *keys = _KEYS.get(name.replace("_", "-"), name).split(".")
        flag = SHORT_FLAGS.get(flag, flag).replace("_", "-")
        if not (keys and flag.startswith("--")):
            others += [flag, text] if equals and flag in _OBJECTS else [flag if flag in _OBJECTS else argument]
            continue
        keys = [key.replace("-", "_") for key in keys] if flag == "--speculative-config" else keys
        objects.setdefault(flag, {})
        _set_key(objects[flag], keys, text if equals else _value(name, rest), name)
    for flag, keyed in objects.items():
        if flag in others[:-1]:
            place = others.index(flag)
            whole = json_object(flag, others[place + 1])
            if twice := sorted(whole.keys() & keyed.keys()):
                raise InputError(f"{flag} and {flag}.{twice[0]} both set {twice[0]}. Give only one.")
            keyed = whole | keyed
            del others[place : place + 2]
        others += [flag, json.dumps(keyed)]
    return others


def _set_key(holder: Any, keys: list[str], text: str, flag: str) -> None:
    *outer, key = keys
    for each in outer:
        holder = holder.setdefault(each, {}) if isinstance(holder, dict) else None
    if isinstance(holder, dict) and key.endswith("+") and isinstance(holder.setdefault(key[:-1], []), list):
        holder[key[:-1]] += map(_parsed, text.split(","))
    elif isinstance(holder, dict) and key.removesuffix("+") not in holder:
        holder[key] = _parsed(text)
    else:
        raise InputError(f"{flag} sets what an earlier flag has set. Give only one of them.")


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return read_count(text)


def _split(argument: str) -> list[str]:
    """`--max_model_len=8` as `--max-model-len` and `8`."""
    name, equals, value = argument.partition("=")
    name = SHORT_FLAGS.get(name, name)
    if not name.startswith("--"):
        return [argument]
    name = name.replace("_", "-")
    if name in (*_IDLE.keys() - _IDLE_SWITCHES, *LIST_FLAGS, "--model", "--dtype"):
        return [name, value] if equals else [name]
    return [name + equals + value]


def _value(flag: str, rest: list[str]) -> str:
    if not rest:
        raise InputError(f"{flag} needs a value.")
    return rest.pop(0)
