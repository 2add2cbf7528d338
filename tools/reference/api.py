"""The Python API's classes, as griffe reads them from the source and as pydantic holds their settings."""

import json
from collections.abc import Iterator
from enum import Enum
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import griffe
from pydantic.fields import FieldInfo

import forerun
from forerun.config.counts import DeviceDefault
from tools.reference.markdown import listed, number

_INTERNAL = "Forerun's own fronts"
"""A member whose docstring says that it is for these is not for users."""
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most"}


class Entry(NamedTuple):
    name: str
    text: str
    kind: str = ""
    default: str = ""


def docstring(name: str) -> str:
    """That of a class, a function or a constant, by its name within the package."""
    return _text(_package()[name])


def settings(name: str) -> Iterator[Entry]:
    """The fields with a docstring. The others are vLLM's, and change nothing."""
    for key, field in resolve_name(f"forerun.{name}").__pydantic_fields__.items():
        if field.description:
            yield Entry(key, field.description, _values(field), _default(field))


def idle_settings(name: str) -> list[str]:
    return [key for key, field in resolve_name(f"forerun.{name}").__pydantic_fields__.items() if not field.description]


def attributes(name: str) -> Iterator[Entry]:
    """The public attributes and properties of a class."""
    for member in _members(name):
        if isinstance(member, griffe.Attribute):
            yield Entry(member.name, _text(member), str(member.annotation or ""))


def methods(name: str) -> Iterator[Entry]:
    """The methods that are for users, each named by its signature."""
    for member in _members(name):
        if isinstance(member, griffe.Function):
            prefix = f"{member.path.split('.')[-2]}." if member.labels & {"classmethod", "staticmethod"} else ""
            prefix = "await " if "async" in member.labels else prefix
            yield Entry(f"{prefix}{member.name}({', '.join(_parameters(member))})", _text(member))


@cache
def _package() -> Any:
    return griffe.load("forerun", search_paths=[Path(forerun.__file__).parents[1]], allow_inspection=False)


def _members(name: str) -> list[Any]:
    members = _package()[name].members.values()
    return [each for each in members if not each.name.startswith("_") and _INTERNAL not in _text(each)]


def _text(member: Any) -> str:
    if member.docstring is None:
        raise ValueError(f"{member.path} is in the reference, but has no docstring. Give it one.")
    return str(member.docstring.value)


def _parameters(function: griffe.Function) -> Iterator[str]:
    keywords = [each for each in function.parameters if each.kind is griffe.ParameterKind.keyword_only]
    for each in function.parameters:
        if keywords and each is keywords[0]:
            yield "*"
        if each.name not in ("self", "cls"):
            yield each.name if each.default is None else f"{each.name}={each.default}".replace("'", '"')


def _values(field: FieldInfo) -> str:
    bounds = ((word, getattr(each, key, None)) for each in field.metadata for key, word in _BOUNDS.items())
    limits = " and ".join(f"{word} {number(bound)}" for word, bound in bounds if bound is not None)
    return ", ".join(filter(None, (listed(_alternatives(field.annotation), "or"), limits)))


def _alternatives(kind: Any) -> list[str]:
    """Spelled here, since Python's own spelling of a type differs between its versions."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return [name for each in arguments if each is not NoneType for name in _alternatives(each)]
    if origin is Annotated:
        return _alternatives(arguments[0])
    if origin is Literal:
        return list(map(json.dumps, arguments))
    if origin is not None:
        return [f"{origin.__name__}[{', '.join(getattr(each, '__name__', '...') for each in arguments)}]"]
    return [kind.__name__]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, DeviceDefault):
        return "by device"
    if isinstance(field.default, Enum):
        return f"`{field.default.name}`"
    return f"`{json.dumps(field.default) if isinstance(field.default, str) else field.default}`"
