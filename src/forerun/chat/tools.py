"""Tools on the way in: how a model is told of them, and the schema that makes it call one."""

from collections.abc import Sequence
from typing import Any

from forerun.chat.conversation import Call, Json, Tool
from forerun.chat.formats import CallFormat, as_json
from forerun.sampling.schemas.document import is_pointer

MAX_FORCED_CALLS = 8
"""Most calls in a list that a grammar holds, which a small model might never close."""

_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


def call_schema(tools: Sequence[Tool], form: CallFormat, many: bool = False, or_answer: Json | None = None) -> Json:
    """A schema for a call of one of `tools`, or a list of calls, or else JSON that fits `or_answer`."""
    parts = {f"tool{place}": arguments_schema(tool) for place, tool in enumerate(tools)}
    choices: list[Json] = [
        {
            "type": "object",
            "properties": {"name": {"const": tool.name}, form.arguments_key: {"$ref": f"#/$defs/{part}"}},
            "required": ["name", form.arguments_key],
            "additionalProperties": False,
        }
        for part, tool in zip(parts, tools, strict=True)
    ]
    if or_answer is not None:
        parts["answer"] = or_answer
        choices.append({"$ref": "#/$defs/answer"})
    schema: Json = {"anyOf": choices}
    if many:
        schema = {"type": "array", "items": schema, "minItems": 1, "maxItems": MAX_FORCED_CALLS}
    return schema | {"$defs": {name: _moved(part, f"#/$defs/{name}") for name, part in parts.items()}}


def arguments_schema(tool: Tool) -> Json:
    """An object schema that admits only the arguments that it lists, unless it says something else about others."""
    schema = (tool.function.get("parameters") or {"type": "object", "properties": {}}) | {"type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (schema.keys() <= _PLAIN_OBJECT_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)):
        return schema
    return schema | {"additionalProperties": False} if all(str(name) in listed for name in required) else schema


def instructions(tools: Sequence[Tool], form: CallFormat) -> str:
    """What tells the model of tools that its template does not show."""
    listed = "\n".join(as_json(tool.function) for tool in tools)
    example = form.serialize([Call("TOOL_NAME", {"ARGUMENT_NAME": "VALUE"})])
    return (
        f"You can call these tools:\n{listed}\n\n"
        f"To call a tool, answer in exactly this form:\n{example}\n"
        "If no tool is needed, answer in plain text."
    )


def _moved(schema: Json, root: str) -> Json:
    """`schema`, with its references to its own parts rewritten for its place at `root` in a larger one."""

    def rewrite(key: str | None, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: rewrite(name, member) for name, member in value.items()}
        if isinstance(value, list):
            return [rewrite(None, member) for member in value]
        if key == "$ref" and is_pointer(value):
            return root + value[1:]
        return value

    return {key: rewrite(key, value) for key, value in schema.items() if key not in ("$id", "$schema")}
