"""A custom tool takes one free text. Open models know only functions, so they call it as one with that parameter."""

from typing import Literal

from forerun.chat.conversation import Json, read_arguments
from forerun.server.protocol import ContentPart, ToolName

_PARAMETER = "input"


class _Text(ContentPart):
    type: Literal["text"]


class _Grammar(ContentPart):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(ContentPart):
    name: ToolName
    description: str | None = None
    format: _Text | _Grammar | None = None

    @property
    def parameters(self) -> Json:
        """The text is written inside a JSON string, where its grammar cannot hold it. So the model is shown that."""
        about = "The tool's whole input, as one string."
        if isinstance(self.format, _Grammar):
            about += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        text = {"type": "string", "description": about}
        return {"type": "object", "properties": {_PARAMETER: text}, "required": [_PARAMETER]}


def arguments_for(text: str) -> Json:
    return {_PARAMETER: text}


def input_in(arguments: str) -> str:
    """The text in a call's arguments. If they are not one string, the tool gets them as they are, and can object."""
    read = read_arguments(arguments)
    values = list(read.values()) if isinstance(read, dict) else []
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
