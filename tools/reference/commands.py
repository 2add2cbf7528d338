"""The commands and their flags, as typer holds them."""

from collections.abc import Iterable, Iterator
from inspect import cleandoc
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import typer

from forerun.cli import app
from forerun.cli.flags import NO_MODEL
from forerun.config import EngineConfig, SamplingParams, StructuredOutputsParams
from forerun.config.validation import documented, flag_help

_COMMANDS: dict[str, Any] = typer.main.get_command(app).commands  # type: ignore[attr-defined]
_SHARED = {"sampling": (SamplingParams, StructuredOutputsParams), "engine": (EngineConfig,)}
"""The settings whose flags several commands have, and which are listed once."""
_HAS_ALL = {"sampling": "generate", "engine": "serve"}
_DECLARED = {
    each: get_args(get_type_hints(command.callback, include_extras=True)[each.name])
    for command in _COMMANDS.values()
    for each in command.params
}
"""Each parameter's type and its `Option` or `Argument`. What typer makes of those differs between its releases."""
_PLACEHOLDERS = {int: "N", float: "NUMBER"}


class Flag(NamedTuple):
    spelling: str
    default: str
    help: str


class Share(NamedTuple):
    """Which of a group's flags a command has, and its own defaults for them."""

    group: str
    has: list[str]
    lacks: list[str]
    defaults: list[str]


class Command(NamedTuple):
    name: str
    help: str
    usage: str
    flags: list[Flag]
    shares: list[Share]


def every() -> Iterator[Command]:
    for name, command in _COMMANDS.items():
        arguments = [_argument(each) for each in command.params if _is_argument(each)]
        own = [each for each in command.params if not any(_is_in(group, each) for group in _SHARED)]
        shares = [share for group in _SHARED if (share := _share(group, command)).has]
        yield Command(name, cleandoc(command.help), " ".join(["forerun", name, *arguments]), _flags(own), shares)


def shared(group: str) -> list[Flag]:
    return _flags(_in_group(group))


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _is_in(group: str, parameter: Any) -> bool:
    """The name alone does not tell, since `plan` and `doctor` have flags of their own with the engine's names."""
    fields = [field for owner in _SHARED[group] if (field := documented(owner).get(parameter.name))]
    return not _is_argument(parameter) and any(parameter.help.startswith(flag_help(field)) for field in fields)


def _in_group(group: str) -> list[Any]:
    return [each for each in _COMMANDS[_HAS_ALL[group]].params if _is_in(group, each)]


def _share(group: str, command: Any) -> Share:
    if not any(_is_in(group, each) for each in command.params):
        return Share(group, [], [], [])
    # `--seed` is in both groups, so a flag counts if it is in either.
    given = {each.name: each for each in command.params if any(_is_in(other, each) for other in _SHARED)}
    usual = {name: field.default for owner in _SHARED[group] for name, field in documented(owner).items()}
    has = [given[each.name] for each in _in_group(group) if each.name in given]
    return Share(
        group,
        has=[each.opts[0] for each in has],
        lacks=[each.opts[0] for each in _in_group(group) if each.name not in given],
        defaults=[f"{each.opts[0]} {each.default:g}" for each in has if each.default not in (None, usual[each.name])],
    )


def _flags(parameters: Iterable[Any]) -> list[Flag]:
    return [Flag(_spelling(each), _default(each), _DECLARED[each][1].help) for each in parameters]


def _argument(parameter: Any) -> str:
    name = _placeholder(parameter).replace("[", "").replace("]", "")
    return name if parameter.required else f"[{name}]"


def _spelling(parameter: Any) -> str:
    if _is_argument(parameter):
        return f"`{_argument(parameter).strip('[]')}`"
    if parameter.is_flag:
        return ", ".join(f"`{each}`" for each in (*parameter.opts, *parameter.secondary_opts))
    return f"`{parameter.opts[0]} {_placeholder(parameter)}`"


def _placeholder(parameter: Any) -> str:
    kind = _DECLARED[parameter][0]
    while get_origin(kind) not in (None, Literal):  # an optional value, or a list
        kind = get_args(kind)[0]
    return str(parameter.metavar or "|".join(get_args(kind)) or _PLACEHOLDERS.get(kind, "TEXT"))


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if parameter.default is None or parameter.default in ("", NO_MODEL):
        return ""
    if isinstance(parameter.default, bool):
        return "on" if parameter.default else "off"
    return f"`{parameter.default:g}`" if isinstance(parameter.default, float) else f"`{parameter.default}`"
