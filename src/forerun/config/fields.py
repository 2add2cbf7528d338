"""How a setting is declared, and checked against its declaration."""

import copy
import difflib
import functools
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field as Declared
from dataclasses import dataclass, field, fields
from fractions import Fraction
from numbers import Integral
from types import NoneType, UnionType
from typing import Annotated, Any, Self, TypeVar, Union, dataclass_transform, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from forerun.errors import InputError

# pydantic looks for lone surrogates only in a text whose length is bounded.
_STRICT = ConfigDict(strict=True, allow_inf_nan=False, str_min_length=0)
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

_Class = TypeVar("_Class", bound=type)


class DeviceDefault(int):
    """A default that an engine replaces with the one for its device. Until then it reads as a CPU's."""


def setting(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    read: Callable[[Any], Any] | None = None,
    secret: bool = False,
) -> Any:
    """A dataclass field with the sentence that `--help` shows for it and, for a number, its bounds.

    `read` turns its other spellings into a value of its type.
    """
    metadata = {"help": help, "least": least, "above": above, "most": most, "read": read}
    return field(default=default, repr=not secret, metadata=metadata)


def spelled_as(declared: Declared[Any]) -> Any:
    """The type to which a command line's words for a field are parsed."""
    if declared.metadata.get("read"):
        return str
    choices = get_args(declared.type) if get_origin(declared.type) in (Union, UnionType) else (declared.type,)
    return next((choice for choice in choices if get_origin(choice) in (list, dict)), choices[0])


def read_count(given: Any) -> Any:
    """A count from its text, in which, as in vLLM, k and m are powers of 1,000 and K and M are powers of 1,024."""
    count = (
        re.fullmatch(r"(-?\d{1,18})([KM]?)|(\d{1,9}(?:\.\d{1,9})?)([km])", given) if isinstance(given, str) else None
    )
    if count is None:
        return given
    unit = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}[count[4] or count[2]]
    return int(Fraction(count[1] or count[3]) * unit)


def idle(*values: Any, reason: str) -> Any:
    """A field for a setting of vLLM's that is accepted only with the values at which it changes nothing."""
    return field(default=values[0], repr=False, compare=False, metadata={"idle": values, "reason": reason})


def require_idle(name: str, value: Any, values: tuple[Any, ...], reason: str) -> None:
    if value is not None and value not in values:
        raise InputError(f"{name} must be {' or '.join(map(repr, values))}, not {shown(value)}: {reason}.")


class Settings:
    """Base of the dataclasses of settings. It refuses unknown names, wrong types and numbers out of bounds."""

    def __new__(cls, *args: Any, **given: Any) -> Self:
        refuse_unknown(given, cls.__dataclass_fields__, f"argument of {cls.__name__}")  # type: ignore[attr-defined]
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for declared in fields(self):  # type: ignore[arg-type]
            bounds = {bound: declared.metadata.get(bound) for bound in ("least", "above", "most")}
            value = getattr(self, declared.name)
            if "idle" in declared.metadata:
                require_idle(declared.name, value, declared.metadata["idle"], declared.metadata["reason"])
                self._set(declared.name, declared.default)
                continue
            if isinstance(declared.default, DeviceDefault) and (value is None or isinstance(value, DeviceDefault)):
                self._set(declared.name, declared.default)
                continue
            if read := declared.metadata.get("read"):
                value = read(value)
            self._set(declared.name, checked(declared.name, value, declared.type, **bounds))

    def _set(self, name: str, value: Any) -> None:
        """For `__post_init__` only: put a value in its normal form."""
        object.__setattr__(self, name, value)


class Changeable(Settings):
    """Settings whose fields may be assigned, as vLLM's may. What was assigned is checked by `clone`."""

    def __post_init__(self) -> None:
        self._settle()

    def _settle(self) -> None:
        """Check the fields and put copies in their place. A clone does only this, whatever a subclass adds."""
        super().__post_init__()

    def __setattr__(self, name: str, value: Any) -> None:
        is_users_subclass = type(self).__module__.partition(".")[0] != "forerun"  # which may have other attributes
        if name not in (known := self.__dataclass_fields__) and not is_users_subclass:  # type: ignore[attr-defined]
            refuse_unknown([name], known, f"field of {type(self).__name__}")
        super().__setattr__(name, value)

    def clone(self) -> Self:
        """A checked copy that shares nothing with this one."""
        clone = copy.copy(self)
        clone._settle()
        return clone


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
def thawed_dataclass(kind: _Class) -> _Class:
    """A dataclass whose fields may be assigned, and which a frozen dataclass may still inherit from."""
    dataclass(frozen=True, kw_only=True)(kind)
    delattr(kind, "__setattr__")
    return kind


def refuse_unknown(given: Iterable[Any], known: Iterable[str], what: str) -> None:
    names = list(known)
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(str(name), names, n=1)
            way_out = f"Did you mean {close[0]!r}?" if close else f"The known ones are {', '.join(names)}."
            raise InputError(f"{shown(name)} is not a known {what}. {way_out}")


def checked(
    name: str, value: Any, kind: Any, least: float | None = None, above: float | None = None, most: float | None = None
) -> Any:
    """`value` as a plain value of the type `kind`: NumPy's numbers become Python's, and containers are copied."""
    plain = _plain(value, kind)
    try:
        return _validator(kind, least, above, most).validate_python(plain)
    except ValidationError as error:
        faults = error.errors()
    # Each member of a union has its faults. The deepest is that of the member that was meant.
    fault = max(faults, key=lambda fault: len(fault["loc"]))
    if fault["type"] not in _EXPECTED:
        words = (("at least", least), ("above", above), ("at most", most))
        expected = " and ".join(f"{word} {bound:,}" for word, bound in words if bound is not None)
    elif fault["input"] is not plain:
        part = "entry" if not isinstance(plain, dict) else "key" if fault["loc"][-1] == "[key]" else "value"
        name, expected = f"Each {part} of {name}", _expected(fault)
    elif fault["type"] in ("finite_number", "string_unicode"):  # the type is right, so the others are no help
        expected = _expected(fault)
    else:
        expected = " or ".join([*map(_expected, faults), *["None"] * (NoneType in get_args(kind))])
    raise InputError(f"{name} must be {expected}, not {shown(fault['input'])}.")


def shown(value: Any) -> str:
    """A user's value for a message: short, and with nothing that a terminal would act on."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number that large"
    return reprlib.repr(value)


@functools.cache
def _validator(kind: Any, least: float | None, above: float | None, most: float | None) -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[kind, Field(ge=least, gt=above, le=most)], config=_STRICT)


def _plain(value: Any, kind: Any) -> Any:
    """Converts what a strict check would refuse, though it can mean only one thing."""
    containers = {get_origin(member) for member in (kind, *get_args(kind))}
    if isinstance(value, Mapping) and dict in containers:
        return {_scalar(key): _scalar(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | set) and list in containers:
        return list(map(_scalar, value))
    if isinstance(value, list | tuple) and tuple in containers:
        return tuple(map(_scalar, value))
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _expected(fault: Mapping[str, Any]) -> str:
    overflowed = fault["type"] == "float_type" and type(fault["input"]) is int
    choices = fault.get("ctx", {}).get("expected", "").replace(" or ", ", ")
    return _EXPECTED["finite_number" if overflowed else fault["type"]].format(choices=choices)
