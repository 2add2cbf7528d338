"""Calls in Qwen's XML. Its values have no quotes, so only the tool's schema tells 1 from "1"."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from forerun.chat import values
from forerun.chat.conversation import Json
from forerun.chat.cursor import Cursor, Malformed, Parser, Wait
from forerun.chat.parts import Arguments, CallStart
from forerun.chat.syntaxes import WHOLE, Tools, tool_name

_PARAMETER, _END_PARAMETER, _END_FUNCTION, _END_CALL = "<parameter=", "</parameter>", "</function>", "</tool_call>"
_ENDS = tuple(space + tag for space in ("", "\n") for tag in (_END_PARAMETER, _PARAMETER, _END_FUNCTION))
_NULLS = tuple(f"{null}\n{tag}" for null in ("None", "null") for tag in (_END_PARAMETER, _PARAMETER, _END_FUNCTION))
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_BRANCHES = 256  # of one schema


def xml_call(cursor: Cursor, tools: Tools) -> Parser[None]:
    """`<function=add><parameter=a>1</parameter></function>`, on lines. Models sometimes leave out a closing tag."""
    yield from cursor.expect("<function=")
    name = yield from tool_name(cursor, tools)
    yield from cursor.expect(">")
    yield from (CallStart(name), Arguments("{"))
    root = tools[name].function.get("parameters")
    objects = list(_branches(root, root))
    unwritten = {key for each in objects for key in _dictionary(each.get("properties"))}
    first = True
    while (yield from cursor.expect(_PARAMETER, _END_FUNCTION, _END_CALL)) == _PARAMETER:
        key = yield from cursor.until(">")
        yield from cursor.expect(">")
        yield from cursor.take("\n")
        yield Arguments(values.serialize_key(key, first))
        unwritten.discard(key)
        yield from _value(cursor, _types(root, objects, key), unwritten)
        first = False
    yield from (Arguments("}"), WHOLE)


def _value(cursor: Cursor, types: set[str], unwritten: Collection[str]) -> Parser[None]:
    if types == {"string"} or (types == {"string", "null"} and not (yield from cursor.sees(*_NULLS))):
        yield Arguments('"')
        while piece := (yield from _piece(cursor, unwritten)):
            yield Arguments(values.serialize(piece)[1:-1])
        yield Arguments('"')
        return
    pieces = []
    while piece := (yield from _piece(cursor, unwritten)):
        pieces.append(piece)
    value = text = "".join(pieces)
    with suppress(Malformed):
        value = values.parsed(text)
    is_text = isinstance(value, str) or ("string" in types and _TYPE_NAMES[type(value)] not in types)
    yield Arguments(values.serialize(text if is_text else value))


def _piece(cursor: Cursor, unwritten: Collection[str]) -> Wait[str]:
    """More of a value, or nothing once it is over. A value may hold XML, so what follows a tag decides."""
    if piece := (yield from cursor.piece(*_ENDS)):
        return piece
    start = cursor.at
    if not (tag := (yield from cursor.take(*_ENDS))):
        raise Malformed
    if tag == f"\n{_END_PARAMETER}":
        return ""
    if tag.endswith(_PARAMETER):
        is_over = bool((yield from cursor.sees(*(f"{name}>" for name in unwritten))))
    else:
        yield from cursor.space()
        following = (_PARAMETER, _END_FUNCTION) if tag == _END_PARAMETER else ("<function=",)
        is_over = bool((yield from cursor.sees(*following, _END_CALL))) or cursor.at == len(cursor.text)
    cursor.at = start if is_over and tag != _END_PARAMETER else start + len(tag)
    return "" if is_over else tag


def _types(root: Any, objects: list[Json], key: str) -> set[str]:
    """The JSON types that a parameter may have; none if its schema does not say. An integer counts as a number."""
    listed = [
        _dictionary(each.get("properties"))[key] for each in objects if key in _dictionary(each.get("properties"))
    ]
    types = set()
    for schema in _branches(root, {"anyOf": listed or [each.get("additionalProperties") for each in objects]}):
        declared = schema.get("type")
        types |= {kind for kind in _list(declared) or [declared] if isinstance(kind, str)}
        constants = [schema["const"]] if "const" in schema else _list(schema.get("enum"))
        types |= {_TYPE_NAMES.get(type(constant), "string") for constant in constants}
    return {"number" if kind == "integer" else kind for kind in types}


def _branches(root: Any, schema: Any) -> Iterator[Json]:
    """The schema, and all that it refers to or combines for the same value."""
    waiting, seen = [schema], set[int]()
    while waiting and len(seen) < _MOST_BRANCHES:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        waiting += [branch for keyword in ("anyOf", "oneOf", "allOf") for branch in _list(schema.get(keyword))]
        waiting += [schema.get("then"), schema.get("else")]
        if isinstance(reference := schema.get("$ref"), str):
            target = root
            for step in reference.split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                members = {str(place): each for place, each in enumerate(_list(target))} or _dictionary(target)
                target = members.get(step)
            waiting.append(target)


def _dictionary(given: Any) -> Json:
    return given if isinstance(given, dict) else {}


def _list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else []
