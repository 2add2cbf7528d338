"""What a request's answer is held to."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic.dataclasses import dataclass

from forerun.config.validation import NO_FLAG, STRICT, Settings, idle
from forerun.errors import InputError, shown

_KINDS = ("json", "regex", "choice", "grammar", "json_object")


class Constraint(NamedTuple):
    """However it was spelled. Its source is a schema, a list of texts, or the text of a pattern or a grammar."""

    kind: Literal["json", "choice", "regex", "grammar"]
    source: Any


@dataclass(unsafe_hash=True, config=STRICT)
class StructuredOutputsParams(Settings):
    """A constraint on the answer, under vLLM's names. Give exactly one of the fields."""

    json: Annotated[str | dict[str, Any] | None, NO_FLAG] = None
    """Write only JSON that fits this schema, which may be given as text."""
    regex: str | None = None
    """Write only a text that this regular expression matches as a whole."""
    choice: list[str] | None = None
    """Write exactly one of these texts."""
    grammar: str | None = None
    """Write only a text of this grammar, in GBNF or in Lark's syntax."""
    json_object: Annotated[bool | None, NO_FLAG] = None
    """Write any JSON object."""
    disable_any_whitespace: Annotated[bool, idle(False, True, reason="JSON always has one layout")] = False
    disable_additional_properties: Annotated[bool, idle(False, reason="the schema's additionalProperties decides")] = (
        False
    )
    whitespace_pattern: Annotated[None, idle(None, reason="JSON always has one layout")] = None
    structural_tag: Annotated[None, idle(None, reason="a grammar in Lark's syntax can hold JSON between tags")] = None

    def __post_init__(self) -> None:
        given = [kind for kind in _KINDS if getattr(self, kind) not in (None, False)]
        if len(given) != 1:
            raise InputError(
                f"Structured output takes exactly one of {', '.join(_KINDS)}, but it has "
                f"{' and '.join(given) or 'none of them'}."
            )
        if self.json is not None:
            self.json = copied_schema(self.json, "json")
        if self.choice == []:
            raise InputError("choice is empty. List the texts that the answer may be.")
        if self.grammar is not None and not self.grammar.strip():
            raise InputError('grammar is empty. Give one such as: root ::= "yes" | "no"')

    def clone(self) -> Self:
        """A checked copy that shares nothing with this one."""
        return replace(self)

    @property
    def constraint(self) -> Constraint:
        if self.choice is not None:
            return Constraint("choice", self.choice)
        if self.regex is not None:
            return Constraint("regex", self.regex)
        if self.grammar is not None:
            return Constraint("grammar", self.grammar)
        return Constraint("json", {"type": "object"} if self.json is None else self.json)


def copied_structured_outputs(given: Any) -> StructuredOutputsParams | None:
    """A checked copy of one, or of a dictionary of its fields."""
    if isinstance(given, StructuredOutputsParams):
        return given.clone()
    if isinstance(given, Mapping):
        return StructuredOutputsParams(**{str(name): value for name, value in given.items()})
    if given is not None:
        raise InputError(f"structured_outputs must be a StructuredOutputsParams or None, not {shown(given)}.")
    return None


def copied_schema(schema: str | dict[str, Any], name: str) -> dict[str, Any]:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        copy = json.loads(json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(copy, dict):
        raise InputError(f"{name} must be a JSON schema, which is an object, not {shown(copy)}.")
    return copy
