"""The sizes of a schema that decide how long llguidance takes to give a mask."""

import json
import re
from dataclasses import dataclass
from typing import Any

from forerun.sampling.schemas.document import (
    Document,
    Json,
    entries,
    is_pointer,
    members,
    optional_properties,
    unenforceable,
)

MAX_REQUIRED_CHARACTERS = 64 * 1024
"""Longest text that the shortest value of any part of a schema may have."""
MAX_REQUIRED_STRING = 4096
"""The same for a constant, a property's name or a string under a pattern, whose characters cost more."""

_PATTERN_PIECES = re.compile(r"\\[pPxu]\{[^}]{0,40}\}|\\.|\[(?:\\.|[^\]\\])*\]?|\{ *(\d{1,12})[, \d]*\}|.", re.DOTALL)


@dataclass(frozen=True)
class Sizes:
    required_length: int
    """About the most characters that any part requires. llguidance works out all forced text before a mask."""
    optional_properties: int
    """Of the object that has the most."""


def measure(schema: Json) -> Sizes:
    """Raises InputError if counts or references multiply into more required text than the limits allow."""
    return _Measure(schema).sizes()


class _Measure:
    def __init__(self, root: Json) -> None:
        self._document = Document(root)
        self._known: dict[int, int] = {}

    def sizes(self) -> Sizes:
        # A stack of its own, since a chain of references can be longer than Python's. A cycle adds nothing.
        pending: list[tuple[Any, bool]] = [(self._document.root, False)]
        widest = 0
        while pending:
            schema, parts_are_known = pending.pop()
            if parts_are_known:
                self._known[id(schema)] = _within(self._length(schema), MAX_REQUIRED_CHARACTERS, "a value")
            elif isinstance(schema, dict) and id(schema) not in self._known:
                self._known[id(schema)] = 1
                widest = max(widest, optional_properties(schema))
                properties = [*entries(schema, "properties").values(), *entries(schema, "patternProperties").values()]
                others = [schema.get(keyword) for keyword in ("items", "additionalItems", "additionalProperties")]
                lists = members(schema, "items", "prefixItems", "anyOf", "oneOf")
                pending.append((schema, True))
                pending += [(part, False) for part in (*properties, *others, *lists, *self._conjuncts(schema))]
        return Sizes(max(self._known.values()), widest)

    def _length(self, schema: Json) -> int:
        properties = entries(schema, "properties")
        required = [name for name in members(schema, "required") if isinstance(name, str)]
        item = max(self._of(schema.get("items")), self._of(schema.get("additionalItems")))
        constants = [schema.get("const"), *members(schema, "enum")]
        strings = [len(json.dumps(constant, ensure_ascii=False)) for constant in constants]
        strings += [*map(len, [*properties, *required]), *map(pattern_length, entries(schema, "patternProperties"))]
        if isinstance(schema.get("pattern"), str):
            strings += [pattern_length(schema["pattern"]), _count(schema, "minLength")]
        return (
            _within(max(strings), MAX_REQUIRED_STRING, "a constant, a name or a pattern")
            + sum(len(name) + self._of(properties.get(name)) for name in required)
            + _count(schema, "minItems") * item
            + sum(map(self._of, [*members(schema, "items", "prefixItems"), *self._conjuncts(schema)]))
            + max(map(self._of, members(schema, "anyOf", "oneOf")), default=0)
        )

    def _conjuncts(self, schema: Json) -> list[Any]:
        target = [self._document.target(schema["$ref"])] if is_pointer(schema.get("$ref")) else []
        return members(schema, "allOf") + target

    def _of(self, schema: Any) -> int:
        return self._known.get(id(schema), 1)


def _within(length: int, limit: int, subject: str) -> int:
    if length > limit:
        raise unenforceable(f"it has {subject} that takes more than the limit of {limit:,} characters to write")
    return length


def _count(schema: Json, keyword: str) -> int:
    count = schema.get(keyword)
    return max(int(count), 0) if isinstance(count, int | float) else 0


def pattern_length(pattern: str) -> int:
    """The length of the pattern's longest alternative, with each count at its least, or 1 where that is 0."""
    outer: list[tuple[int, int]] = []
    longest = length = last = 0
    for piece in _PATTERN_PIECES.finditer(pattern):
        if piece[0] == "(":
            outer.append((longest, length))
            longest = length = last = 0
        elif piece[0] == ")" and outer:
            last = max(longest, length)
            longest, length = outer.pop()
            length += last
        elif piece[0] == "|":
            longest, length, last = max(longest, length), 0, 0
        elif piece[1]:
            repeated = min(last * max(int(piece[1]), 1), MAX_REQUIRED_STRING + 1)
            length, last = length - last + repeated, repeated
        else:
            length, last = length + 1, 1
    return max(longest, length)
