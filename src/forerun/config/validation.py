"""Settings are pydantic's dataclasses. This module words pydantic's refusals for users, as an `InputError`."""

import difflib
import functools
import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from forerun.errors import InputError, shown

STRICT = ConfigDict(
    strict=True,
    extra="forbid",
    allow_inf_nan=False,
    str_min_length=0,  # pydantic looks for lone surrogates only in a text whose length is bounded
    use_attribute_docstrings=True,
)

NO_FLAG = object()
"""Annotates a field that has a docstring, but no command-line flag."""

_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most"}
_EXPECTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text",
    "string_unicode": "valid Unicode, with no lone surrogate",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "a dictionary",
    "literal_error": "one of {choices}",
}
"""What the value should have been, for each of pydantic's errors but those of bounds."""


class _Refusing(type):
    """The metaclass of settings, since pydantic writes their `__init__` and wraps whatever a validator raises."""

    def __call__(cls, *args: Any, **given: Any) -> Any:
        try:
            return super().__call__(*args, **given)
        except ValidationError as error:
            raise _refusal(error, cls) from None


class Settings(metaclass=_Refusing):
    """Base of the dataclasses of settings. A field's docstring is its flag's help and its entry in the reference."""

    @field_validator("*", mode="before")
    @classmethod
    def _as_plain(cls, value: Any) -> Any:
        return _plain(value)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse a misspelt name. The value is checked when a request takes its copy."""
        if type(self).__module__.startswith("forerun."):  # a user's subclass may have attributes of its own
            refuse_unknown([name], self.__dataclass_fields__, f"field of {type(self).__name__}")  # type: ignore[attr-defined]
        super().__setattr__(name, value)


def documented(settings: type) -> dict[str, FieldInfo]:
    """The fields that have a flag: those with a docstring, unless they are marked `NO_FLAG`."""
    declared: dict[str, FieldInfo] = settings.__pydantic_fields__  # type: ignore[attr-defined]
    return {name: field for name, field in declared.items() if field.description and NO_FLAG not in field.metadata}


def flag_help(field: FieldInfo) -> str:
    """The first paragraph of a field's docstring. The rest is about values that only Python can give."""
    return " ".join(str(field.description).partition("\n\n")[0].split())


def spelled_as(field: FieldInfo) -> Any:
    """The type to which a command line's words for a field are parsed. A field with a reader takes them as text."""
    if any(isinstance(each, BeforeValidator) for each in field.metadata):
        return str
    choices = get_args(field.annotation) if get_origin(field.annotation) in (Union, UnionType) else (field.annotation,)
    return next((choice for choice in choices if get_origin(choice) in (list, dict)), choices[0])


def idle(*values: Any, reason: str) -> BeforeValidator:
    """Annotates a setting of vLLM's that is accepted only with the values at which it changes nothing."""

    def first_value(value: Any, info: ValidationInfo) -> Any:
        require_idle(str(info.field_name), value, values, reason)
        return values[0]

    return BeforeValidator(first_value)


def require_idle(name: str, value: Any, values: tuple[Any, ...], reason: str) -> None:
    if value is not None and value not in values:
        raise InputError(f"{name} must be {' or '.join(map(repr, values))}, not {shown(value)}: {reason}.")


def refuse_unknown(given: Iterable[Any], known: Iterable[str], what: str) -> None:
    names = list(known)
    for name in given:
        if name not in names:
            raise _unknown(name, names, what)


def checked(name: str, value: Any, kind: Any, **bounds: float) -> Any:
    """An argument that is no field, checked as a field of the type `kind` is. The bounds are `ge`, `gt` and `le`."""
    adapter, field = _adapter(kind, **bounds)
    try:
        return adapter.validate_python(_plain(value))
    except ValidationError as error:
        raise _wrong_value(name, field, error.errors()) from None


def fault_in(error: ValidationError, where: str) -> tuple[str, str]:
    """For nested data whose own path is `where`: the path of the first field that is wrong, and what is wrong."""
    faults = error.errors(include_url=False)
    # Of the alternatives of a union, the one that got furthest is likeliest the one that was meant.
    fault = max((each for each in faults if each["loc"][:1] == faults[0]["loc"][:1]), key=lambda each: len(each["loc"]))
    steps = [str(step) for step in fault["loc"] if "[" not in str(step) and step not in ("str", "int")]
    return ".".join(filter(None, (where, *steps))), fault["msg"].removeprefix("Value error, ")


@functools.cache
def _adapter(kind: Any, **bounds: Any) -> tuple[TypeAdapter[Any], FieldInfo]:
    bounded: Any = Annotated[kind, Field(**bounds)]
    return TypeAdapter(bounded, config=STRICT), FieldInfo.from_annotation(bounded)


def _plain(value: Any) -> Any:
    """Converts what a strict check would refuse, though it can mean only one thing: NumPy's integers, paths, sets."""
    if isinstance(value, Mapping):
        return {_scalar(key): _scalar(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | set):
        return list(map(_scalar, value))
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if not isinstance(value, int) and isinstance(value, Integral):
        return int(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _refusal(error: ValidationError, settings: Any) -> Exception:
    """The refusal of the first field that is wrong."""
    faults = error.errors()
    first = faults[0]
    if first["type"] == "value_error":
        return first["ctx"]["error"]
    name, declared = str(first["loc"][0]), settings.__pydantic_fields__
    if first["type"] == "unexpected_keyword_argument":
        return _unknown(name, list(declared), f"argument of {settings.__name__}")
    if name not in declared or first["type"] in ("missing", "multiple_argument_values"):
        return TypeError(f"{settings.__name__}(), argument {name}: {first['msg']}.")
    own = [fault for fault in faults if fault["loc"][0] == name]
    return _wrong_value(name, declared[name], own)


def _unknown(name: Any, known: list[str], what: str) -> InputError:
    close = difflib.get_close_matches(str(name), known, n=1)
    way_out = f"Did you mean {close[0]!r}?" if close else f"The known ones are {', '.join(known)}."
    return InputError(f"{shown(name)} is not a known {what}. {way_out}")


def _wrong_value(name: str, field: FieldInfo, faults: list[Any]) -> InputError:
    # Each member of a union has its faults. The deepest is that of the member that was meant.
    fault = max(faults, key=lambda fault: len(fault["loc"]))
    if fault["type"] not in _EXPECTED:
        bounds = ((word, getattr(each, key, None)) for each in field.metadata for key, word in _BOUNDS.items())
        expected = " and ".join(f"{word} {bound:,}" for word, bound in bounds if bound is not None)
    elif part := _part_at(fault["loc"], field):
        name, expected = f"Each {part} of {name}", _expected(fault)
    elif fault["type"] in ("finite_number", "string_unicode"):  # the type is right, so the others are no help
        expected = _expected(fault)
    else:
        expected = " or ".join([*map(_expected, faults), *["None"] * (NoneType in get_args(field.annotation))])
    return InputError(f"{name} must be {expected}, not {shown(fault['input'])}.")


def _part_at(location: tuple[int | str, ...], field: FieldInfo) -> str | None:
    """Which part of a container a fault lies in, if it is not in the container itself."""
    if "[key]" in location:
        return "key"
    if not any(isinstance(step, int) for step in location):
        return None
    is_dictionary = dict in map(get_origin, (field.annotation, *get_args(field.annotation)))
    return "value" if is_dictionary else "entry"


def _expected(fault: Mapping[str, Any]) -> str:
    overflowed = fault["type"] == "float_type" and type(fault["input"]) is int
    choices = fault.get("ctx", {}).get("expected", "").replace(" or ", ", ")
    return _EXPECTED["finite_number" if overflowed else fault["type"]].format(choices=choices)
