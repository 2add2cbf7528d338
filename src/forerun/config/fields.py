"""How a setting is declared, and checked against its declaration."""

import difflib
import math
import os
import reprlib
import types
from collections.abc import Iterable, Mapping
from dataclasses import field, fields
from numbers import Integral, Real
from typing import Any, Literal, Self, Union, get_args, get_origin

from forerun.errors import InputError

_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    tuple: "a list",
    dict: "a dictionary",
    types.NoneType: "None",
}


def setting(
    default: Any, help: str, *, least: float | None = None, above: float | None = None, most: float | None = None
) -> Any:
    """A dataclass field with the sentence that `--help` shows for it and, for a number, its bounds."""
    return field(default=default, metadata={"help": help, "least": least, "above": above, "most": most})


class Settings:
    """Base of the frozen dataclasses of settings. It refuses unknown names, wrong types and numbers out of bounds."""

    def __new__(cls, *args: Any, **given: Any) -> Self:
        refuse_unknown(given, cls.__dataclass_fields__, f"argument of {cls.__name__}")  # type: ignore[attr-defined]
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for declared in fields(self):  # type: ignore[arg-type]
            value = checked(declared.name, getattr(self, declared.name), declared.type)
            if isinstance(value, int | float):
                _check_bounds(declared.name, value, declared.metadata)
            self._set(declared.name, value)

    def _set(self, name: str, value: Any) -> None:
        """For `__post_init__` only: put a value in its normal form."""
        object.__setattr__(self, name, value)


def refuse_unknown(given: Iterable[Any], known: Iterable[str], what: str) -> None:
    names = list(known)
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(str(name), names, n=1)
            way_out = f"Did you mean {close[0]!r}?" if close else f"The known ones are {', '.join(names)}."
            raise InputError(f"{shown(name)} is not a known {what}. {way_out}")


def checked(name: str, value: Any, kind: Any) -> Any:
    """`value` as a plain value of the type `kind`: NumPy's numbers become Python's, and containers are copied."""
    options = get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)
    for option in options:
        if _fits(value, option):
            return _converted(name, value, option)
    raise InputError(f"{name} must be {' or '.join(map(_describe, options))}, not {shown(value)}.")


def shown(value: Any) -> str:
    """A user's value for a message: short, and with nothing that a terminal would act on."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number that large"
    return reprlib.repr(value)


def _fits(value: Any, kind: Any) -> bool:
    origin = get_origin(kind) or kind
    if origin is Any:
        return True
    if origin is Literal:
        return isinstance(value, str) and value in get_args(kind)
    if origin in (int, float):
        return isinstance(value, Integral if origin is int else Real) and not isinstance(value, bool)
    accepted: dict[Any, Any] = {str: str | os.PathLike, list: list | tuple | set, tuple: list | tuple, dict: Mapping}
    return isinstance(value, accepted.get(origin, origin))


def _converted(name: str, value: Any, kind: Any) -> Any:
    origin, inner = get_origin(kind) or kind, get_args(kind)
    if origin is int:
        return int(value)
    if origin is float:
        return _finite(name, value)
    if origin is str:
        return _valid_text(name, os.fspath(value))
    if origin in (list, tuple):
        return origin(checked(f"Each entry of {name}", entry, inner[0]) for entry in value)
    if origin is dict:
        return {
            checked(f"Each key of {name}", key, inner[0]): checked(f"Each value of {name}", entry, inner[1])
            for key, entry in value.items()
        }
    return value


def _finite(name: str, value: Any) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except OverflowError:
        pass
    raise InputError(f"{name} must be a finite number, not {shown(value)}.")


def _valid_text(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} must be valid Unicode, but has a lone surrogate ({text[error.start]!a}).") from None
    return text


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(map(repr, get_args(kind)))
    return _KIND_NAMES[get_origin(kind) or kind]


def _check_bounds(name: str, value: float, bounds: Mapping[str, Any]) -> None:
    least, above, most = bounds.get("least"), bounds.get("above"), bounds.get("most")
    if (least is None or value >= least) and (above is None or value > above) and (most is None or value <= most):
        return
    words = (("at least", least), ("above", above), ("at most", most))
    allowed = " and ".join(f"{word} {bound:,}" for word, bound in words if bound is not None)
    raise InputError(f"{name} must be {allowed}, not {shown(value)}.")
