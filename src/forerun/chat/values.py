"""Reads a value as JSON, Python or Gemma 4 spells it, and gives it as JSON while it is being written."""

import json
import math
import re
from contextlib import suppress
from typing import Any

from forerun.chat.cursor import Cursor, Malformed, Parser, Wait
from forerun.chat.parts import Arguments

GEMMA_QUOTE = '<|"|>'

_QUOTES = ('"', "'", GEMMA_QUOTE)
_WORD = re.compile(r"[\w.+-]*")
_END_OF_GEMMA_CALL = "}<tool_call|>"
_UNQUOTED = re.compile(r"[^,}\]<]*")
_BEFORE_OPENING_QUOTE = re.compile(r"(,\s*[\w.-]+:[\[{]*|[,\[])\Z")
_BARE_KEY = re.compile(r"[^:=,(){}\[\]\"'<]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/", "\\": "\\", '"': '"', "'": "'"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_DEEPEST = 64


def value(cursor: Cursor, depth: int = 0, unquoted: bool = False) -> Parser[None]:
    """With `unquoted`, a string may lack its opening quote or both, as Gemma 4's sometimes do."""
    if depth > _DEEPEST:
        raise Malformed
    yield from cursor.space()
    opening = yield from cursor.take("{", "[", *([] if unquoted else ["("]), *_QUOTES)
    if opening == "{":
        yield from members(cursor, ":", "}", depth, unquoted)
    elif opening == "[":
        yield Arguments("[")
        yield from _items(cursor, "]", depth, unquoted, first=True)
    elif opening == "(":
        yield from _tuple(cursor, depth)
    elif opening:
        yield from _string(cursor, opening)
    elif unquoted:
        yield Arguments((yield from _unquoted(cursor)))
    else:
        yield Arguments(_scalar((yield from cursor.run(_WORD))))


def members(cursor: Cursor, equals: str, closing: str, depth: int = 0, unquoted: bool = False) -> Parser[None]:
    """An object after its opening bracket, or Python's keyword arguments."""
    yield Arguments("{")
    first = True
    while (yield from goes_on(cursor, closing, first)):
        name = yield from key(cursor)
        yield from cursor.expect(equals)
        yield Arguments(serialize_key(name, first))
        yield from value(cursor, depth + 1, unquoted)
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


def _items(cursor: Cursor, closing: str, depth: int, unquoted: bool, first: bool) -> Parser[None]:
    """The rest of a list."""
    while (yield from goes_on(cursor, closing, first)):
        yield Arguments("" if first else ", ")
        yield from value(cursor, depth + 1, unquoted)
        first = False
    yield Arguments("]")


def _tuple(cursor: Cursor, depth: int) -> Parser[None]:
    """A list, unless the brackets hold one value and no comma."""
    if not (yield from goes_on(cursor, ")", first=True)):
        yield Arguments("[]")
        return
    item = serialize((yield from whole(value(cursor, depth + 1))))
    yield from cursor.space()
    if (yield from cursor.take(")")):
        yield Arguments(item)
        return
    yield Arguments(f"[{item}")
    yield from _items(cursor, ")", depth, unquoted=False, first=False)


def _string(cursor: Cursor, quote: str) -> Parser[None]:
    """Models write raw newlines in strings. Between Gemma's quotes nothing is escaped, and the last may be missing."""
    if quote != GEMMA_QUOTE and (yield from cursor.take(quote * 2)):
        quote *= 3
    marks = (quote, _END_OF_GEMMA_CALL) if quote == GEMMA_QUOTE else (quote, "\\")
    yield Arguments('"')
    while True:
        while piece := (yield from cursor.piece(*marks)):
            yield Arguments(serialize(piece)[1:-1])
        if (yield from cursor.sees(_END_OF_GEMMA_CALL)) or (yield from cursor.expect(*marks)) == quote:
            break
        yield Arguments(serialize((yield from _escaped(cursor)))[1:-1])
    yield Arguments('"')


def _unquoted(cursor: Cursor) -> Wait[str]:
    """A number or a constant, or else text up to a quote that closes it, or else text up to the next comma."""
    start = cursor.at
    plain = yield from cursor.run(_UNQUOTED)
    if (yield from cursor.sees(",", "}", "]")):
        with suppress(Malformed):
            return _scalar(plain.strip())
    rest = yield from cursor.until(GEMMA_QUOTE, _END_OF_GEMMA_CALL)
    if not _BEFORE_OPENING_QUOTE.search(rest) and (yield from cursor.take(GEMMA_QUOTE)):
        return serialize(plain + rest)
    cursor.at = start + len(plain)
    if not plain:
        raise Malformed
    return serialize(plain.strip())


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
