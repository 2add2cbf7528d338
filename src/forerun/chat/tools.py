"""Tools on the way in: how a model is told of them, and the schema that makes it call one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from forerun.chat.conversation import Call, Json, Tool
from forerun.chat.tags import CALL, END_CALL
from forerun.errors import InputError

MAX_FORCED_CALLS = 8
"""Most calls in one answer under `tool_choice: "required"`, where a small model might never close the list."""

_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}

ToolFormat = Literal["hermes", "llama3_json"]


@dataclass(frozen=True)
class ToolStyle:
    """How one model writes calls."""

    format: ToolFormat
    native: bool
    """Whether its chat template is known to ask for that format."""

    @classmethod
    def of(cls, prompt_with_tools: str, chosen: ToolFormat | None) -> Self:
        found: ToolFormat | None = None
        if CALL in prompt_with_tools and "<function=" not in prompt_with_tools:
            found = "hermes"
        elif "<|start_header_id|>" in prompt_with_tools:
            found = "llama3_json"
        return cls(chosen or found or "hermes", native=bool(chosen or found))

    @property
    def arguments_key(self) -> str:
        return "arguments" if self.format == "hermes" else "parameters"

    def call_schema(self, tools: Sequence[Tool], many: bool = False, or_answer: Json | None = None) -> Json:
        """A schema for a call of one of `tools`, or a list of calls, or else JSON that fits `or_answer`."""
        parts = {f"tool{place}": _closed(tool.function.get("parameters")) for place, tool in enumerate(tools)}
        choices: list[Json] = [
            {
                "type": "object",
                "properties": {"name": {"const": tool.name}, self.arguments_key: {"$ref": f"#/$defs/{part}"}},
                "required": ["name", self.arguments_key],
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

    def spell(self, call: Call) -> str:
        """A call as the model would write it."""
        arguments = call.arguments if isinstance(call.arguments, str) else _json(call.arguments)
        spelled = f'{{"name": {_json(call.name)}, "{self.arguments_key}": {arguments}}}'
        return f"{CALL}\n{spelled}\n{END_CALL}" if self.format == "hermes" else spelled

    def instructions(self, tools: Sequence[Tool]) -> str:
        """What tells the model of tools that its template does not show."""
        listed = "\n".join(_json(tool.function) for tool in tools)
        example = self.spell(Call("TOOL_NAME", {"ARGUMENT_NAME": "VALUE"}))
        return (
            f"You can call these tools:\n{listed}\n\n"
            f"To call a tool, answer in exactly this form:\n{example}\n"
            "If no tool is needed, answer in plain text."
        )


def completed(tool: Tool) -> Tool:
    """The tool with every optional field that a template may take for granted."""
    function = {name: value for name, value in tool.function.items() if value is not None}
    parameters = function.get("parameters") or {}
    if isinstance(parameters, dict) and isinstance(properties := parameters.get("properties", {}), dict):
        described = {
            name: {"description": ""} | each if isinstance(each, dict) else each for name, each in properties.items()
        }
        parameters = _no_arguments() | parameters | {"properties": described}
    function |= {"description": function.get("description", ""), "parameters": parameters}
    return Tool(tool.definition | {"function": function} if "function" in tool.definition else function)


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise InputError(f"A tool or a call holds something that is not JSON: {error}.") from None


def _no_arguments() -> Json:
    return {"type": "object", "properties": {}}


def _closed(parameters: Json | None) -> Json:
    """An object schema that admits only the arguments that it lists, unless it says something else about others."""
    schema = (parameters or _no_arguments()) | {"type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (schema.keys() <= _PLAIN_OBJECT_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)):
        return schema
    return schema | {"additionalProperties": False} if all(str(name) in listed for name in required) else schema


def _moved(schema: Json, root: str) -> Json:
    """`schema`, with its references to its own parts rewritten for its place at `root` in a larger one."""

    def rewrite(key: str | None, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: rewrite(name, member) for name, member in value.items()}
        if isinstance(value, list):
            return [rewrite(None, member) for member in value]
        if key == "$ref" and isinstance(value, str) and (value == "#" or value.startswith("#/")):
            return root + value[1:]
        return value

    return {key: rewrite(key, value) for key, value in schema.items() if key not in ("$id", "$schema")}
