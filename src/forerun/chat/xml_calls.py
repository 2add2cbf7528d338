"""Calls in Qwen's XML and in GLM's. Their values have no quotes, so only the tool's schema tells 1 from "1"."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from forerun.chat import values
from forerun.chat.conversation import Json
from forerun.chat.cursor import Cursor, Malformed, Parser, Wait
from forerun.chat.parts import Arguments, CallStart
from forerun.chat.syntaxes import WHOLE, Tools, tool_name
from forerun.sampling.schemas.document import Document, entries, members

_PARAMETER, _END_PARAMETER, _END_FUNCTION, _END_CALL = "<parameter=", "</parameter>", "</function>", "</tool_call>"
_ENDS = tuple(space + tag for space in ("", "\n") for tag in (_END_PARAMETER, _PARAMETER, _END_FUNCTION))
_NULLS = tuple(f"{null}\n{tag}" for null in ("None", "null") for tag in (_END_PARAMETER, _PARAMETER, _END_FUNCTION))
GLM_TAGS = _KEY, _END_KEY, _VALUE, _END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_GLM_NULLS = f"null{_END_VALUE}", f"None{_END_VALUE}"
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
    unwritten = {key for each in objects for key in entries(each, "properties")}
    first = True
    while (yield from cursor.expect(_PARAMETER, _END_FUNCTION, _END_CALL)) == _PARAMETER:
        key = yield from cursor.until(">")
        yield from cursor.expect(">")
        yield from cursor.take("\n")
        yield Arguments(values.serialize_key(key, first))
        unwritten.discard(key)
        yield from _value(cursor, _types(root, objects, key), partial(_piece, cursor, unwritten), _NULLS)
        first = False
    yield from (Arguments("}"), WHOLE)


def glm_call(cursor: Cursor, tools: Tools) -> Parser[None]:
    """`add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`, which older models write on lines."""
    name = yield from tool_name(cursor, tools)
    tag = yield from cursor.expect(_KEY, _END_CALL)
    yield from (CallStart(name), Arguments("{"))
    root = tools[name].function.get("parameters")
    objects, first = list(_branches(root, root)), True
    while tag == _KEY:
        key = yield from cursor.until(_END_KEY)
        yield from cursor.expect(_END_KEY)
        yield from cursor.expect(_VALUE)
        yield Arguments(values.serialize_key(key, first))
        yield from _value(cursor, _types(root, objects, key), partial(_glm_piece, cursor), _GLM_NULLS)
        tag, first = (yield from cursor.take(_KEY, _END_CALL)), False
    yield from (Arguments("}"), WHOLE)


def _value(cursor: Cursor, types: set[str], read: Callable[[], Wait[str]], nulls: tuple[str, ...]) -> Parser[None]:
    """`read` gives more of the value, or nothing once it is over."""
    if types == {"string"} or (types == {"string", "null"} and not (yield from cursor.sees(*nulls))):
        yield Arguments('"')
        while piece := (yield from read()):
            yield Arguments(values.serialize(piece)[1:-1])
        yield Arguments('"')
        return
    pieces = []
    while piece := (yield from read()):
        pieces.append(piece)
    value = text = "".join(pieces)
    with suppress(Malformed):
        value = values.parsed(text)
    is_text = isinstance(value, str) or ("string" in types and _TYPE_NAMES[type(value)] not in types)
    yield Arguments(values.serialize(text if is_text else value))


def _piece(cursor: Cursor, unwritten: Collection[str]) -> Wait[str]:
    """A value may hold XML, so what follows a tag decides whether it is over."""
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


def _glm_piece(cursor: Cursor) -> Wait[str]:
    if piece := (yield from cursor.piece(_END_VALUE)):
        return piece
    if not (yield from cursor.take(_END_VALUE)):
        raise Malformed
    space = yield from cursor.space()
    is_over = (yield from cursor.sees(_KEY, _END_CALL)) or cursor.at == len(cursor.text)
    return "" if is_over else _END_VALUE + space


def _types(root: Any, objects: list[Json], key: str) -> set[str]:
    """The JSON types that a parameter may have; none if its schema does not say. An integer counts as a number."""
    listed = [each["properties"][key] for each in objects if key in entries(each, "properties")]
    types = set()
    for schema in _branches(root, {"anyOf": listed or [each.get("additionalProperties") for each in objects]}):
        types |= {kind for kind in members(schema, "type") or [schema.get("type")] if isinstance(kind, str)}
        constants = [schema["const"]] if "const" in schema else members(schema, "enum")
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
        waiting += members(schema, "anyOf", "oneOf", "allOf")
        waiting += [schema.get("then"), schema.get("else")]
        if isinstance(reference := schema.get("$ref"), str):
            waiting.append(Document(root).target(reference))
