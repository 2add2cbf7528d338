"""CSV that a spreadsheet opens as it is meant, and in which no cell is a formula."""

import csv
import io
import json
import re
from collections.abc import Iterable
from typing import Any

# Some programs skip spaces and control characters first, and some read the full-width signs as the plain ones.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r" *[+-](\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?%? *", re.ASCII)


def spreadsheet(rows: Iterable[Iterable[Any]], delimiter: str) -> bytes:
    """In UTF-8 with the mark by which Excel knows it. A value that is not text is written as JSON."""
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def _cell(value: Any) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.replace("\0", "\\x00")  # or readers take the file for a binary one
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
