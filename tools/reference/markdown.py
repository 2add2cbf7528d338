"""The templates' filters, which write help strings, docstrings and numbers as Markdown."""

import re
from collections.abc import Iterable

_LITERAL = re.compile(
    r"""`[^`]+` | "[a-z_]+"
    | \["\*"\] | \[(?:self|ngram)\] | ollama:NAME:TAG | \b(?:None|False|True)\b
    | (?<![\w-])--[a-z][a-z-]*             # a flag
    | \b[A-Za-z]+(?:_[A-Za-z]+)+(?:\.json)?  # a setting, a variable or a file
    """,
    re.VERBOSE,
)


def prose(text: str) -> str:
    """Help is written for a terminal, so the names in it have no backticks yet."""
    return _LITERAL.sub(lambda name: f"`{name[0].strip('`')}`", text)


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def listed(names: Iterable[object], conjunction: str = "and") -> str:
    """Names as code, in the form "a, b and c"."""
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def number(value: float) -> str:
    return f"{int(value) if value == int(value) else value:,}"


def size(count: int) -> str:
    """A count of bytes, in the largest unit that gives it exactly."""
    unit, name = next(each for each in ((1 << 20, "MiB"), (1 << 10, "KiB"), (1, "bytes")) if count % each[0] == 0)
    return f"{count // unit:,} {name}"


FILTERS = (prose, cell, listed, number, size)
