"""Turns the fields of `EngineConfig` and `SamplingParams` into flags, so that each setting is declared once."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NewType, get_origin

import typer
from pydantic.fields import FieldInfo

from forerun.chat.defaults import SamplingDefaults
from forerun.config import EngineConfig, SamplingParams, StructuredOutputsParams
from forerun.config.counts import DeviceDefault
from forerun.config.validation import documented, flag_help, spelled_as
from forerun.errors import InputError

Command = Callable[..., Any]

NO_MODEL = "(none)"
"""The default of MODEL in a command that can do without one."""
TypedSampling = NewType("TypedSampling", dict[str, Any])
"""The arguments of `SamplingParams` whose flags were typed, for a command that leaves the others to the model."""
_SETTINGS = (SamplingParams, TypedSampling, EngineConfig)


def settings_as_flags(*, without: Collection[str] = (), **defaults: Any) -> Callable[[Command], Command]:
    """Decorate a command whose parameters include an `EngineConfig`, a `SamplingParams` or a `TypedSampling`.

    Typer sees the argument MODEL and a flag for each field; the command gets the checked dataclasses. `defaults`
    replace the fields' own, and fields named in `without` get no flag. A name that both classes have (`seed`) is
    one flag that sets both.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command, eval_str=True).parameters
        settings = {name: each.annotation for name, each in own.items() if each.annotation in _SETTINGS}
        flags: dict[str, _Flag] = {}
        for kind in (kind for kind in _SETTINGS if kind in settings.values()):
            for owner in (EngineConfig,) if kind is EngineConfig else (SamplingParams, StructuredOutputsParams):
                for name, field in documented(owner).items():
                    default = None if kind is TypedSampling else defaults.get(name, field.default)
                    if name not in without:
                        flags.setdefault(name, _Flag(name, field, default))

        @functools.wraps(command)
        def run(**given: Any) -> Any:
            values = defaults | {name: flag.read(given.pop(name)) for name, flag in flags.items()}
            return command(**given, **{name: _settings(kind, values) for name, kind in settings.items()})

        parameters = [flag.parameter() for flag in flags.values() if flag.is_argument]
        parameters += [each.replace(kind=each.KEYWORD_ONLY) for name, each in own.items() if name not in settings]
        parameters += [flag.parameter() for flag in flags.values() if not flag.is_argument]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _settings(kind: Any, values: dict[str, Any]) -> Any:
    if kind is EngineConfig:
        return EngineConfig(**_arguments(EngineConfig, values))
    constraint = _typed(_arguments(StructuredOutputsParams, values))
    sampling: dict[str, Any] = _arguments(SamplingParams, values) | {"structured_outputs": constraint or None}
    if kind is SamplingParams:
        return SamplingParams(**sampling)
    SamplingDefaults().params(_typed(sampling))  # for its refusals
    return _typed(sampling)


def _typed(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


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
            argument = typer.Argument(metavar="MODEL", help=flag_help(self._field), show_default=False)
            default = inspect.Parameter.empty if self._default is self._field.default else self._default
            return inspect.Parameter(name, kind, default=default, annotation=Annotated[str, argument])
        is_json = get_origin(self._type) is dict
        sentence = flag_help(self._field) + (" May be repeated." if get_origin(self._type) is list else "")
        option = typer.Option(
            f"{self._spelling}/--no-{self._spelling[2:]}" if self._type is bool else self._spelling,
            help=sentence,
            metavar="JSON" if is_json else None,
        )
        annotation: Any = Annotated[(str if is_json else self._type) | None, option]
        return inspect.Parameter(name, kind, default=self._default, annotation=annotation)

    def read(self, value: Any) -> Any:
        """The field's value, from what typer parsed."""
        if self._name == "grammar" and value is not None and os.path.exists(value):
            return _file_text(self._spelling, value)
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
    """The value of a flag that takes a dictionary, as JSON or as the name of a file that holds it."""
    is_file = os.path.exists(text)
    source = _file_text(flag, text) if is_file else text
    try:
        value = json.loads(source)
    except (ValueError, RecursionError) as error:
        subject = f"the file {text} is" if is_file else "its value is no file's name, and is"
        raise InputError(f"{flag} takes a JSON object, but {subject} not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f'{flag} takes a JSON object, such as {{"key": 1}}, not {text}.')
    return value


def _file_text(flag: str, name: str) -> str:
    try:
        data = Path(name).read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"{flag} names {name}, which cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{flag} names {name}, which is not Unicode text. Save it as UTF-8.") from None
