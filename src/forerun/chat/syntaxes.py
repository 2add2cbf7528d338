"""The ways in which models write one call. Each parser yields its `CallStart`, its `Arguments`, and then `WHOLE`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from forerun.chat import values
from forerun.chat.conversation import Tool, read_arguments
from forerun.chat.cursor import Cursor, Malformed, Parser, Wait
from forerun.chat.parts import Arguments, CallStart

Tools = Mapping[str, Tool]
Syntax = Callable[[Cursor, Tools], Parser[None]]

WHOLE = Arguments("")
"""Told by its identity. What goes wrong after it does not undo the call."""

_NAME = re.compile(r"[\w.:-]*")
_ARGUMENT_KEYS = ("arguments", "parameters")


def json_call(cursor: Cursor, tools: Tools) -> Parser[None]:
    """`{"name": "add", "arguments": {"a": 1}}`. Arguments that come before the name wait for it."""
    yield from cursor.expect("{")
    fields: dict[str, Any] = {}
    called = False
    while (yield from values.goes_on(cursor, "}", first=not fields)):
        key = yield from values.key(cursor)
        yield from cursor.expect(":")
        yield from cursor.space()
        if key in _ARGUMENT_KEYS and "name" in fields and not called and (yield from cursor.sees("{")):
            yield from with_arguments(cursor, CallStart(fields["name"]))
            called = True
            continue
        fields[key] = yield from values.whole(values.value(cursor))
        if key == "name":
            _known(fields[key], tools)
    if called:
        return
    if "name" not in fields or (len(fields) > 1 and fields.keys().isdisjoint(_ARGUMENT_KEYS)):
        raise Malformed
    if not isinstance(arguments := read_arguments(fields.get("arguments", fields.get("parameters"))), dict):
        raise Malformed
    yield from (CallStart(fields["name"]), Arguments(values.serialize(arguments)), WHOLE)


def mistral_call(cursor: Cursor, tools: Tools) -> Parser[None]:
    """`add[ARGS]{"a": 1}`, perhaps with `[CALL_ID]` and an id after the name."""
    name = yield from tool_name(cursor, tools)
    identity = (yield from cursor.run(_NAME)) if (yield from cursor.take("[CALL_ID]")) else ""
    if not (yield from cursor.take("[ARGS]")):
        raise Malformed
    yield from with_arguments(cursor, CallStart(name, identity))


def gemma_call(cursor: Cursor, tools: Tools) -> Parser[None]:
    """`call:add{a:1}`."""
    yield from cursor.expect("call:")
    yield from with_arguments(cursor, CallStart((yield from tool_name(cursor, tools))), unquoted=True)


def python_call(cursor: Cursor, tools: Tools) -> Parser[None]:
    """`add(a=1)`."""
    name = yield from tool_name(cursor, tools)
    yield from cursor.expect("(")
    yield CallStart(name)
    yield from values.members(cursor, "=", ")")
    yield WHOLE


def with_arguments(cursor: Cursor, start: CallStart, unquoted: bool = False) -> Parser[None]:
    yield from cursor.expect("{")
    yield start
    yield from values.members(cursor, ":", "}", unquoted=unquoted)
    yield WHOLE


def tool_name(cursor: Cursor, tools: Tools) -> Wait[str]:
    return _known((yield from cursor.run(_NAME)), tools)


def _known(name: Any, tools: Tools) -> str:
    if not isinstance(name, str) or name not in tools:
        raise Malformed
    return name
