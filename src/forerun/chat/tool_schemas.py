"""Shows a tool's whole schema through a template that refuses or drops parts of some.

Many templates print a schema as JSON. Others translate it, to TypeScript or Python, and know only its common keywords.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from forerun.chat.capabilities import Render
from forerun.chat.conversation import Conversation, Json, Message, Tool
from forerun.chat.formats import as_json
from forerun.errors import InputError

_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum", "default", "title", "name")
_TYPES = ("string", "number", "integer", "boolean", "array", "object")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_FIRST_MARK = 730_000_000
_MARK = re.compile(r"73\d{7}")
_DESCRIBED = {"type": "string", "description": "d"}
_AWKWARD = {
    "type": "object",
    "properties": {
        "nullable_text": {"type": ["string", "null"]},
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "either": {"anyOf": [{"$ref": "#/$defs/Point"}, {"const": 1}]},
        "nested": {"type": "array", "items": {"type": "object", "properties": {"inner": _DESCRIBED}}},
        "anything": True,
    },
    "$defs": {"Point": {"type": "object", "properties": {"x": _DESCRIBED}}},
}


class SchemaAdapter:
    """`render` gives prompts whose tools are those that `adapted` gave."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self._suffix = f" {secrets.token_hex(16)}"
        """Disguises a parameter's name while the template runs. Its space keeps the name's place in a sorted list."""
        probes = [_wrapped({"name": "probe", "description": "d", "parameters": _AWKWARD}), Tool({"name": "probe"})]
        self._shows_any = all(self._lost(each) == set() for each in probes)
        nullable = {"properties": {"a": _DESCRIBED | {"type": ["string", "null"]}}}
        self._takes_any_type = self._lost(_completed(_wrapped({"name": "probe", "parameters": nullable}))) is not None
        """Hermes 3's template recurses without end on a type that it does not know, which is slow to find out."""
        named = {name: _DESCRIBED | {"description": f"probe {name} text"} for name in ("ordinary", *_KEYWORDS)}
        prompt = self._prompt(_completed(_wrapped({"name": "probe", "parameters": {"properties": named}}))) or ""
        hidden = {name for name in named if f"probe {name} text" not in prompt}
        self._hidden = set() if "ordinary" in hidden else hidden
        """The names of parameters that the template takes for keywords, and skips."""

    def adapted(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        return tools if self._shows_any and not self._hidden else list(map(self._shown, tools))

    def render(self, conversation: Conversation) -> str:
        if not self._hidden:
            return self._render(conversation)
        tools = [_with_schema(tool, _edited(_schema(tool), self._disguised)) for tool in conversation.tools]
        return self._render(replace(conversation, tools=tools)).replace(self._suffix, "")

    def _disguised(self, schema: Json) -> Json:
        return _renamed(schema, lambda name: name + self._suffix if name in self._hidden else name)

    def _shown(self, tool: Tool) -> Tool:
        """The least changed form that the template takes. Its description has the parts of the schema that it drops."""
        complete = _completed(tool)
        forms = [tool, complete] if self._takes_any_type or _has_usual_types(_schema(tool)) else []
        for form in *forms, _flattened(complete):
            if (lost := self._lost(form)) is not None:
                whole, kept = _parts(_schema(complete)), _parts(_schema(_completed(form)))
                lost |= {part for part in whole if whole[part] != kept.get(part)}
                return _with_note(form, _schema(tool), lost) if lost else form
        return tool

    def _lost(self, tool: Tool) -> set[str | None] | None:
        """The `_parts` of which a name, a description or a constant is not shown. None if the tool is not."""
        numbers = count(_FIRST_MARK)
        marked = {
            part: _edited(schema, lambda each: _marked(each, numbers)) for part, schema in _parts(_schema(tool)).items()
        }
        properties = {
            name: member for part, each in marked.items() if part for name, member in each["properties"].items()
        }
        outline = _with_schema(tool, marked[None] | ({"properties": properties} if properties else {}))
        if (prompt := self._prompt(outline)) is None:
            return None
        shown = set(_MARK.findall(prompt))
        return {part for part, schema in marked.items() if not shown.issuperset(_MARK.findall(as_json(schema)))}

    def _prompt(self, tool: Tool) -> str | None:
        tool = _with_function(tool, tool.function | {"name": "probe_tool"})
        try:
            prompt = self._render(Conversation([Message("user", "probe")], [tool]))
        except InputError:
            return None
        return prompt if tool.name in prompt else None


def _schema(tool: Tool) -> Json:
    schema = tool.function.get("parameters")
    return schema if isinstance(schema, dict) else {}


def _parts(schema: Json) -> dict[str | None, Json]:
    """A schema for each parameter under its name, and one for all else under None."""
    properties = schema.get("properties")
    if not isinstance(properties, dict) or not properties:
        return {None: {key: value for key, value in schema.items() if key != "description"}}
    rest = {key: value for key, value in schema.items() if key not in ("properties", "description")}
    return {None: rest} | {f".{name}": {"properties": {name: member}} for name, member in properties.items()}


def _edited(schema: Any, edit: Callable[[Json], Json]) -> Any:
    """With `edit` applied to the schema and to each one within it."""
    if isinstance(schema, list):
        return [_edited(each, edit) for each in schema]
    if not isinstance(schema, dict):
        return schema
    within = {key: _edited(schema[key], edit) for key in _SUBSCHEMAS if key in schema}
    for key in _NAMED_SCHEMAS:
        if isinstance(schema.get(key), dict):
            within[key] = {name: _edited(member, edit) for name, member in schema[key].items()}
    return edit(schema | within)


def _has_usual_types(schema: Json) -> bool:
    types = []

    def note(each: Json) -> Json:
        types.append(each.get("type", "object"))
        return each

    _edited(schema, note)
    return all(each in _TYPES for each in types)


def _renamed(schema: Json, rename: Callable[[Any], Any]) -> Json:
    if not isinstance(schema.get("properties"), dict):
        return schema
    names = {name: rename(name) for name in schema["properties"]}
    schema = schema | {"properties": {names[name]: member for name, member in schema["properties"].items()}}
    if isinstance(schema.get("required"), list):
        schema["required"] = [names.get(name, name) if isinstance(name, str) else name for name in schema["required"]]
    return schema


def _marked(schema: Json, numbers: "count[int]") -> Json:
    """With a number of its own for each name, description and constant, since templates edit and escape texts."""

    def mark(value: Any) -> Any:
        return (
            str(next(numbers)) if isinstance(value, str) and value else next(numbers) if type(value) is int else value
        )

    marks: Json = {key: mark(schema[key]) for key in ("description", "const") if key in schema}
    if isinstance(schema.get("enum"), list):
        marks["enum"] = list(map(mark, schema["enum"]))
    for key in "anyOf", "oneOf", "allOf":  # A branch may have nothing but a type, which cannot be marked.
        if isinstance(schema.get(key), list):
            marks[key] = [each | {"description": mark("?")} if isinstance(each, dict) else each for each in schema[key]]
    return _renamed(schema | marks, mark)


def _completed(tool: Tool) -> Tool:
    """The tool with every optional field that a template may take for granted."""
    function = {name: value for name, value in tool.function.items() if value is not None}
    schema = {"type": "object", "properties": {}} | _schema(tool)
    if isinstance(properties := schema["properties"], dict):
        schema["properties"] = {
            name: {"description": ""} | each if isinstance(each, dict) else each for name, each in properties.items()
        }
    return _wrapped(function | {"description": function.get("description", ""), "parameters": schema}, tool.strict)


def _flattened(tool: Tool) -> Tool:
    """The tool with nothing but one type and a description for each parameter."""

    def flat(member: Any) -> Json:
        member = member if isinstance(member, dict) else {}
        declared = member.get("type")
        kind = next((each for each in (declared if isinstance(declared, list) else [declared]) if each in _TYPES), None)
        return {"description": str(member.get("description", "")), "type": kind or "object"}

    schema = _schema(tool)
    properties = schema["properties"] if isinstance(schema["properties"], dict) else {}
    required = {"required": schema["required"]} if isinstance(schema.get("required"), list) else {}
    return _with_schema(
        tool, {"type": "object", "properties": {name: flat(each) for name, each in properties.items()}} | required
    )


def _with_note(tool: Tool, schema: Json, lost: set[str | None]) -> Tool:
    parts = [part for name, part in _parts(schema).items() if name and name in lost]
    properties = {name: member for part in parts for name, member in part["properties"].items()}
    rest = _parts(schema)[None] if None in lost else {}
    missing = rest | ({"properties": properties} if properties else {})
    note = f"More of the JSON schema of its arguments: {as_json(missing)}"
    description = " ".join(filter(None, (str(tool.function.get("description") or ""), note)))
    return _with_function(tool, tool.function | {"description": description})


def _wrapped(function: Json, strict: bool = False) -> Tool:
    return Tool({"type": "function", "function": function}, strict)


def _with_function(tool: Tool, function: Json) -> Tool:
    return replace(
        tool, definition=tool.definition | {"function": function} if "function" in tool.definition else function
    )


def _with_schema(tool: Tool, schema: Json) -> Tool:
    return _with_function(tool, tool.function | {"parameters": schema}) if schema else tool
