"""The ways in which models write one call. Each parser yields its `CallStart`, its `Arguments`, and then `WHOLE`."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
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
_ENDS_OF_PARAMETER = (
    "\n</parameter>",
    *(f"</parameter>{space}{following}" for space in ("", "\n") for following in ("<parameter=", "</function>")),
)
_NULLS = tuple(f"{null}\n</parameter>" for null in ("None", "null"))
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_BRANCHES = 64  # of one parameter's schema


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
    name = yield from _name(cursor, tools)
    identity = (yield from cursor.run(_NAME)) if (yield from cursor.take("[CALL_ID]")) else ""
    if not (yield from cursor.take("[ARGS]")):
        raise Malformed
    yield from with_arguments(cursor, CallStart(name, identity))


def gemma_call(cursor: Cursor, tools: Tools) -> Parser[None]:
    """`call:add{a:1}`."""
    yield from cursor.expect("call:")
    yield from with_arguments(cursor, CallStart((yield from _name(cursor, tools))))


def python_call(cursor: Cursor, tools: Tools) -> Parser[None]:
    """`add(a=1)`."""
    name = yield from _name(cursor, tools)
    yield from cursor.expect("(")
    yield CallStart(name)
    yield from values.members(cursor, "=", ")")
    yield WHOLE


def xml_call(cursor: Cursor, tools: Tools) -> Parser[None]:
    """`<function=add><parameter=a>1</parameter></function>`, on lines. Only the tool's schema tells 1 from "1"."""
    yield from cursor.expect("<function=")
    name = yield from _name(cursor, tools)
    yield from cursor.expect(">")
    yield from (CallStart(name), Arguments("{"))
    first = True
    while (yield from cursor.expect("<parameter=", "</function>")) != "</function>":
        key = yield from cursor.until(">")
        yield from cursor.expect(">")
        yield from cursor.take("\n")
        yield Arguments(values.serialize_key(key, first))
        yield from _xml_value(cursor, parameter_types(tools[name], key))
        first = False
    yield from (Arguments("}"), WHOLE)


def with_arguments(cursor: Cursor, start: CallStart) -> Parser[None]:
    yield from cursor.expect("{")
    yield start
    yield from values.members(cursor, ":", "}")
    yield WHOLE


def parameter_types(tool: Tool, key: str) -> set[str]:
    """The JSON types that a parameter may have; none if its schema does not say. An integer counts as a number."""
    root = tool.function.get("parameters")
    waiting, types = [_member(_member(root, "properties"), key)], set()
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            break
        schema = waiting.pop()
        declared = _member(schema, "type")
        types |= {kind for kind in _listed(declared) or [declared] if isinstance(kind, str)}
        types |= {_TYPE_NAMES.get(type(constant), "string") for constant in _listed(_member(schema, "enum"))}
        for keyword in "anyOf", "oneOf", "allOf":
            waiting += _listed(_member(schema, keyword))
        if isinstance(reference := _member(schema, "$ref"), str):
            target = root
            for step in reference.split("/")[1:]:
                target = _member(target, step)
            waiting.append(target)
    return {"number" if kind == "integer" else kind for kind in types}


def _xml_value(cursor: Cursor, types: set[str]) -> Parser[None]:
    if types == {"string"} or (types == {"string", "null"} and not (yield from cursor.sees(*_NULLS))):
        yield Arguments('"')
        while piece := (yield from cursor.piece(*_ENDS_OF_PARAMETER)):
            yield Arguments(values.serialize(piece)[1:-1])
        yield from cursor.expect("</parameter>")
        yield Arguments('"')
        return
    value = text = yield from cursor.until(*_ENDS_OF_PARAMETER)
    yield from cursor.expect("</parameter>")
    with suppress(Malformed):
        value = values.parsed(text)
    is_text = isinstance(value, str) or ("string" in types and _TYPE_NAMES[type(value)] not in types)
    yield Arguments(values.serialize(text if is_text else value))


def _name(cursor: Cursor, tools: Tools) -> Wait[str]:
    return _known((yield from cursor.run(_NAME)), tools)


def _known(name: Any, tools: Tools) -> str:
    if not isinstance(name, str) or name not in tools:
        raise Malformed
    return name


def _member(schema: Any, name: str) -> Any:
    return schema.get(name) if isinstance(schema, dict) else None


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else []
