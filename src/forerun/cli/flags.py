"""Turns the fields of `EngineConfig` and `SamplingParams` into flags, so that each setting is declared once."""

import functools
import inspect
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Annotated, Any, get_origin

import typer
from pydantic.fields import FieldInfo

from forerun.config import EngineConfig, SamplingParams, StructuredOutputsParams
from forerun.config.counts import DeviceDefault
from forerun.config.validation import documented, spelled_as
from forerun.errors import InputError

Command = Callable[..., None]

NO_MODEL = "(none)"
"""The default of MODEL in a command that can do without one."""
_SETTINGS = (SamplingParams, EngineConfig)


def settings_as_flags(*, without: Collection[str] = (), **defaults: Any) -> Callable[[Command], Command]:
    """Decorate a command whose parameters include an `EngineConfig`, a `SamplingParams`, or both.

    Typer sees the argument MODEL and a flag for each field; the command gets the checked dataclasses. `defaults`
    replace the fields' own, and fields named in `without` get no flag. A name that both classes have (`seed`) is
    one flag that sets both.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command, eval_str=True).parameters
        settings = {name: each.annotation for name, each in own.items() if each.annotation in _SETTINGS}
        flags: dict[str, _Flag] = {}
        for kind in (kind for kind in _SETTINGS if kind in settings.values()):
            for owner in (kind, StructuredOutputsParams) if kind is SamplingParams else (kind,):
                for name, field in documented(owner).items():
                    if name not in without:
                        flags.setdefault(name, _Flag(name, field, defaults.get(name, field.default)))

        @functools.wraps(command)
        def run(**given: Any) -> None:
            values = defaults | {name: flag.read(given.pop(name)) for name, flag in flags.items()}
            for name, kind in settings.items():
                arguments = _arguments(kind, values)
                if kind is SamplingParams:
                    constraint = _arguments(StructuredOutputsParams, values)
                    arguments["structured_outputs"] = {k: v for k, v in constraint.items() if v is not None} or None
                given[name] = kind(**arguments)
            command(**given)

        parameters = [flag.parameter() for flag in flags.values() if flag.is_argument]
        parameters += [each.replace(kind=each.KEYWORD_ONLY) for name, each in own.items() if name not in settings]
        parameters += [flag.parameter() for flag in flags.values() if not flag.is_argument]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _arguments(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in documented(kind) if name in values}


class _Flag:
    """One field, as typer sees it. A list is a flag that may be repeated, and a dictionary is JSON."""

    def __init__(self, name: str, field: FieldInfo, default: Any) -> None:
        self._name = name
        self._field = field
        self._default = None if isinstance(default, DeviceDefault) else default  # typer would make it a plain number
        self._spelling = "--" + name.replace("_", "-")
        self.is_argument = name == "model"
        self._type = spelled_as(field)

    def parameter(self) -> inspect.Parameter:
        name, kind = self._name, inspect.Parameter.KEYWORD_ONLY
        if self.is_argument:
            argument = typer.Argument(metavar="MODEL", help=self._field.description, show_default=False)
            default = inspect.Parameter.empty if self._default is self._field.default else self._default
            return inspect.Parameter(name, kind, default=default, annotation=Annotated[str, argument])
        is_json = get_origin(self._type) is dict
        sentence = str(self._field.description) + (" May be repeated." if get_origin(self._type) is list else "")
        option = typer.Option(
            f"{self._spelling}/--no-{self._spelling[2:]}" if self._type is bool else self._spelling,
            help=sentence,
            metavar="JSON" if is_json else None,
        )
        annotation: Any = Annotated[(str if is_json else self._type) | None, option]
        return inspect.Parameter(name, kind, default=self._default, annotation=annotation)

    def read(self, value: Any) -> Any:
        """The field's value, from what typer parsed."""
        if value is None or get_origin(self._type) is not dict:
            return value
        return json_object(self._spelling, value)


def json_texts(flag: str, text: str) -> tuple[str, ...]:
    """The value of a flag that takes a list as JSON."""
    with suppress(ValueError, RecursionError):
        if isinstance(texts := json.loads(text), list) and all(isinstance(each, str) for each in texts):
            return tuple(texts)
    raise InputError(f"{flag} takes a JSON list of strings, such as '[\"*\"]', not {text}.")


def json_object(flag: str, text: str) -> dict[str, Any]:
    """The value of a flag that takes a dictionary."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{flag} takes a JSON object, but its value is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f'{flag} takes a JSON object, such as {{"key": 1}}, not {text}.')
    return value
