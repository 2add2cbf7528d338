"""CSV that a spreadsheet opens as it is meant, and in which no cell calls a function."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

# Some programs skip spaces and control characters first.
_FORMULA = re.compile(r"[\s\x00-\x1f\ufeff]*(?P<sign>[=+\-@])")
_NUMBER = re.compile(r" *[+-](\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?%? *", re.ASCII)
_CALL = re.compile(r"[^\W\d][\d.]*[\s\x00-\x1f]*\(|\||![\w$']|'#")
"""A name before a bracket, the bar of a DDE command, or a reference into another file."""


class Generated(NamedTuple):
    """A cell that a model wrote. Nobody has seen it yet, so it may not even begin like a formula."""

    value: Any


def spreadsheet(rows: Iterable[Iterable[Any]], delimiter: str) -> bytes:
    """In UTF-8 with the mark by which Excel knows it. A value that is not text is written as JSON."""
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def same_cells(one: bytes, other: bytes, delimiter: str) -> bool:
    """Whether two results of `spreadsheet` differ at most in which cells are guarded."""
    opening = f"(^\ufeff|\n|{delimiter})\"'".encode()
    return re.sub(opening, rb'\1"', one) == re.sub(opening, rb'\1"', other)


def _cell(cell: Any) -> str:
    value = cell.value if isinstance(cell, Generated) else cell
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.replace("\0", "\\x00")  # or readers take the file for a binary one
    plain = unicodedata.normalize("NFKC", text)  # some programs read the full-width signs as the plain ones
    formula = _FORMULA.match(plain)
    if isinstance(cell, Generated):
        guarded = text.startswith(("\t", "\r")) or (formula is not None and not _NUMBER.fullmatch(text))
    else:  # The user's own, such as a telephone number, comes back as it was unless it could do harm.
        guarded = formula is not None and (formula["sign"] == "=" or _CALL.search(plain) is not None)
    return f"'{text}" if guarded else text
