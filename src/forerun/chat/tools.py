"""Tools on the way in: how a model is told of them, and the schema that makes it call one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from forerun.chat.conversation import Json, Message, Tool
from forerun.errors import InputError
from forerun.text.tokenizer import Tokenizer

MAX_FORCED_CALLS = 8
"""Most calls in one answer under `tool_choice: "required"`, where a small model might never close the list."""

_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}

ToolFormat = Literal["hermes", "llama3_json"]


@dataclass(frozen=True)
class ToolStyle:
    """How one model writes calls."""

    format: ToolFormat
    native: bool
    """Whether its chat template renders tools, calls and results. If not, they are written into plain messages."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, chosen: ToolFormat | None) -> Self:
        probe = {
            "type": "function",
            "function": {"name": "probe_tool", "description": "", "parameters": _no_arguments()},
        }
        try:
            prompt = tokenizer.render_chat(
                [{"role": "user", "content": "Hi"}], tools=[probe], add_generation_prompt=True
            )
        except InputError:
            prompt = ""
        found: ToolFormat | None = None
        if "<tool_call>" in prompt and "<function=" not in prompt:
            found = "hermes"
        elif "<|start_header_id|>" in prompt:
            found = "llama3_json"
        return cls(chosen or found or "hermes", native="probe_tool" in prompt and bool(chosen or found))

    @property
    def arguments_key(self) -> str:
        return "arguments" if self.format == "hermes" else "parameters"

    def as_plain_messages(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
        """The conversation for a template that knows only system, user and assistant text."""
        plain: list[Message] = []
        after_result = False
        for message in messages:
            if message.role == "tool":
                result = f"<tool_response>\n{message.text}\n</tool_response>"
                plain.append(Message("user", f"{plain.pop().text}\n{result}" if after_result else result))
            else:
                texts = [message.text, *(self._spell(call.name, call.arguments) for call in message.calls)]
                plain.append(replace(message, text="\n".join(filter(None, texts)), calls=()))
            after_result = message.role == "tool"
        if tools:
            own = [plain.pop(0).text] if plain[0].role == "system" else []
            plain.insert(0, Message("system", "\n\n".join([*own, self._instructions(tools)])))
        return plain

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

    def _spell(self, name: str, arguments: Any) -> str:
        call = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return f"<tool_call>\n{call}\n</tool_call>" if self.format == "hermes" else call

    def _instructions(self, tools: Sequence[Tool]) -> str:
        listed = "\n".join(json.dumps(tool.function, ensure_ascii=False) for tool in tools)
        return (
            f"You can call these tools:\n{listed}\n\n"
            f"To call a tool, answer in exactly this form:\n{self._spell('TOOL_NAME', {'ARGUMENT_NAME': 'VALUE'})}\n"
            "If no tool is needed, answer in plain text."
        )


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
