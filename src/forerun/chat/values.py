"""Reads a value as JSON, Python or Gemma 4 spells it, and gives it as JSON while it is being written."""

import json
import math
import re
from typing import Any

from forerun.chat.cursor import Cursor, Malformed, Parser, Wait
from forerun.chat.parts import Arguments

GEMMA_QUOTE = '<|"|>'

_QUOTES = ('"', "'", GEMMA_QUOTE)
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:=,(){}\[\]\"'<]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/", "\\": "\\", '"': '"', "'": "'"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_DEEPEST = 64


def value(cursor: Cursor, depth: int = 0) -> Parser[None]:
    if depth > _DEEPEST:
        raise Malformed
    yield from cursor.space()
    opening = yield from cursor.take("{", "[", *_QUOTES)
    if opening == "{":
        yield from members(cursor, ":", "}", depth)
    elif opening == "[":
        yield from _items(cursor, depth)
    elif opening:
        yield from _string(cursor, opening)
    else:
        yield Arguments(_scalar((yield from cursor.run(_WORD))))


def members(cursor: Cursor, equals: str, closing: str, depth: int = 0) -> Parser[None]:
    """An object after its opening bracket, or Python's keyword arguments."""
    yield Arguments("{")
    first = True
    while (yield from goes_on(cursor, closing, first)):
        name = yield from key(cursor)
        yield from cursor.expect(equals)
        yield Arguments(serialize_key(name, first))
        yield from value(cursor, depth + 1)
        first = False
    yield Arguments("}")


def goes_on(cursor: Cursor, closing: str, first: bool) -> Wait[bool]:
    """Passes the comma before a list's next entry, or else its closing bracket."""
    if not first and (yield from cursor.expect(",", closing)) == closing:
        return False
    yield from cursor.space()
    return not (yield from cursor.take(closing))


def key(cursor: Cursor) -> Wait[str]:
    if (yield from cursor.sees(*_QUOTES)):
        return str((yield from whole(value(cursor))))
    if not (name := (yield from cursor.run(_BARE_KEY)).strip()):
        raise Malformed
    return name


def whole(parser: Parser[None]) -> Wait[Any]:
    """The value that `parser` reads."""
    pieces = []
    for part in parser:
        if isinstance(part, Arguments):
            pieces.append(part.text)
        else:
            yield None
    return json.loads("".join(pieces))


def parsed(text: str) -> Any:
    """The one value that all of `text` spells."""
    cursor = Cursor()
    cursor.text, cursor.ended = text.strip(), True
    pieces = [part.text for part in value(cursor) if isinstance(part, Arguments)]
    if cursor.at < len(cursor.text):
        raise Malformed
    return json.loads("".join(pieces))


def serialize(given: Any) -> str:
    """JSON that is valid Unicode, even if the model wrote the escape of a lone surrogate."""
    return json.dumps(given, ensure_ascii=False).encode(errors="backslashreplace").decode()


def serialize_key(name: str, first: bool) -> str:
    return f"{'' if first else ', '}{serialize(name)}: "


def _items(cursor: Cursor, depth: int) -> Parser[None]:
    yield Arguments("[")
    first = True
    while (yield from goes_on(cursor, "]", first)):
        yield Arguments("" if first else ", ")
        yield from value(cursor, depth + 1)
        first = False
    yield Arguments("]")


def _string(cursor: Cursor, quote: str) -> Parser[None]:
    """Models write raw newlines in strings. Between Gemma's quotes nothing is escaped."""
    marks = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    yield Arguments('"')
    while True:
        while piece := (yield from cursor.piece(*marks)):
            yield Arguments(serialize(piece)[1:-1])
        if (yield from cursor.expect(*marks)) == quote:
            break
        yield Arguments(serialize((yield from _escaped(cursor)))[1:-1])
    yield Arguments('"')


def _escaped(cursor: Cursor) -> Wait[str]:
    """What follows a backslash. As in Python, one that escapes nothing stands for itself."""
    letter = yield from cursor.characters(1)
    if letter not in _HEX_DIGITS:
        return _ESCAPES.get(letter, "\\" + letter)
    digits = yield from cursor.characters(_HEX_DIGITS[letter])
    if not re.fullmatch("[0-9a-fA-F]+", digits) or int(digits, 16) > 0x10FFFF:
        raise Malformed
    return chr(int(digits, 16))


def _scalar(word: str) -> str:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if not _NUMBER.fullmatch(word) or not math.isfinite(float(word)):
        raise Malformed
    return word
