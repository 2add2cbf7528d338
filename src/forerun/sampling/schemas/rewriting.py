"""Rewrites what schema generators write and llguidance lacks. Whatever fits the result fits the original."""

from collections import deque
from collections.abc import Callable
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
from forerun.sampling.schemas.scalars import FORMAT_PATTERNS, rewrite_number, rewrite_string, without_decimal_strings
from forerun.sampling.schemas.unions import deciding_properties

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "discriminator", "$comment"}
_KEYWORDS_OF_NAMES = {"type", "pattern", "format", "minLength", "maxLength", "const", "enum"}
_PROBE_STEPS = 500
_WIDE = 250  # optional properties, beyond which an object gets no unlisted ones: those cost four times as much

Probe = Callable[[Json, str], bool]
"""Whether JSON that fits a schema can begin with a text."""


class _ForeignReferenceError(Exception):
    """The schema has anchors or several `$id`s, which llguidance alone resolves."""


def rewritten(schema: Json, can_begin: Probe) -> Json:
    """An equal or narrower schema. What has no such form stays as it is, and llguidance refuses it by name."""
    try:
        return _Rewriter(schema, can_begin).whole()
    except _ForeignReferenceError:
        return schema


class _Rewriter:
    """Each part that a reference points to is written anew under `$defs`, so that moving a part breaks no pointer."""

    def __init__(self, root: Json, can_begin: Probe) -> None:
        self._document = Document(root)
        self._can_begin = can_begin
        self._names: dict[tuple[int, frozenset[str]], str] = {}
        self._pending: deque[tuple[str, Any, frozenset[str]]] = deque()
        self._has_inner_id = False

    def whole(self) -> Json:
        root = self._part(self._document.root)
        definitions = {}
        while self._pending:
            name, schema, tags = self._pending.popleft()
            definitions[name] = self._part(schema, tags)
        return (root if isinstance(root, dict) else {"allOf": [root]}) | {"$defs": definitions}

    def _part(self, given: Any, tags: frozenset[str] = frozenset()) -> Any:
        """`tags` are the properties by which an enclosing `oneOf` tells its branches apart."""
        if isinstance(given, list):
            return [self._part(each, tags) for each in given]
        if not isinstance(given, dict):
            return given
        self._document.spend(1 + len(members(given, "enum", "required")) // 4)
        if given.get("not") is True or given.get("not") == {}:
            return False
        schema = {keyword: value for keyword, value in given.items() if keyword not in _ANNOTATIONS}
        self._has_inner_id |= "$id" in given and given is not self._document.root
        for keyword in "$defs", "definitions", "$id", "id":
            schema.pop(keyword, None)
        if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
            schema.pop("uniqueItems", None)
        if present := sorted(tags & entries(schema, "properties").keys()):
            required = members(schema, "required")
            schema["required"] = required + [tag for tag in present if tag not in required]
            schema.setdefault("type", "object")
        rewrite_string(schema)
        rewrite_number(schema)
        self._rewrite_children(schema)
        self._rewrite_combinations(schema, tags)
        if "propertyNames" in schema:
            self._rewrite_names(schema, given.get("additionalProperties", True))
        if optional_properties(schema) > _WIDE and schema.get("additionalProperties", True) is True:
            unlisted = {name: True for name in _listed(schema) if name not in schema["properties"]}
            schema |= {"properties": schema["properties"] | unlisted, "additionalProperties": False}
        self._close_if_exhausted(schema)
        return schema

    def _rewrite_children(self, schema: Json) -> None:
        for keyword in "items", "prefixItems", "additionalItems", "additionalProperties":
            if keyword in schema:
                schema[keyword] = self._part(schema[keyword])
        for keyword in "properties", "patternProperties":
            if parts := entries(schema, keyword):
                schema[keyword] = {name: self._part(part) for name, part in parts.items()}

    def _rewrite_combinations(self, schema: Json, tags: frozenset[str]) -> None:
        if "$ref" in schema:
            schema["$ref"] = self._define(self._target(schema["$ref"]), tags)
        if branches := members(schema, "allOf"):
            schema["allOf"] = self._part(branches, tags)
        if branches := members(schema, "anyOf"):
            schema["anyOf"] = self._part(without_decimal_strings(branches), tags)
        if branches := members(schema, "oneOf"):
            deciding = deciding_properties(self._document, branches)
            schema["oneOf"] = self._part(branches, tags | (deciding or set()))
            if deciding is not None and "anyOf" in schema:
                schema["allOf"] = [*members(schema, "allOf"), {"anyOf": schema.pop("oneOf")}]
            elif deciding is not None:
                _rename(schema, "oneOf", "anyOf")

    def _target(self, reference: Any) -> Any:
        if self._has_inner_id or not is_pointer(reference):
            raise _ForeignReferenceError
        if (target := self._document.target(reference)) is None:
            raise unenforceable(f"$ref points to {reference[:200]}, which it does not have")
        return target

    def _define(self, schema: Any, tags: frozenset[str] = frozenset()) -> str:
        key = id(schema), tags
        if key not in self._names:
            self._names[key] = str(len(self._names))
            self._pending.append((self._names[key], schema, tags))
        return f"#/$defs/{self._names[key]}"

    def _rewrite_names(self, schema: Json, values: Any) -> None:
        """Say `propertyNames` with `properties` or `patternProperties`. `values` is what unlisted names may hold."""
        names = {} if schema["propertyNames"] is True else schema["propertyNames"]
        if isinstance(names, dict) and names.keys() - _ANNOTATIONS == {"$ref"}:
            names = self._target(names["$ref"])
        if not isinstance(names, dict) or names.get("type", "string") != "string":
            return
        keywords = names.keys() - _ANNOTATIONS - {"type"}
        listed = _listed(schema)
        if not keywords <= _KEYWORDS_OF_NAMES or (keywords and "patternProperties" in schema):
            return
        if keywords in ({"const"}, {"enum"}):
            given = members(names, "enum") if "enum" in names else [names["const"]]
            self._document.spend(len(given))
            allowed = {name: {"$ref": self._define(values)} for name in given if isinstance(name, str)}
            forbidden = {name: False for name in listed if name not in allowed}
            own = entries(schema, "properties")
            schema["properties"] = own | {name: allowed[name] for name in allowed if name not in own} | forbidden
            schema["additionalProperties"] = False
        elif keywords:
            pattern = _pattern_of_names(names, keywords)
            if pattern is None or listed:
                return
            schema["patternProperties"] = {pattern: schema.get("additionalProperties", True)}
            schema["additionalProperties"] = False
        del schema["propertyNames"]

    def _close_if_exhausted(self, schema: Json) -> None:
        """Where the patterns match only listed names, llguidance would offer a comma that no name can follow."""
        patterns, listed = entries(schema, "patternProperties"), _listed(schema)
        if not (patterns and listed and schema.get("additionalProperties") is False):
            return
        self._document.spend(_PROBE_STEPS)
        unlisted = {
            "type": "object",
            "properties": dict.fromkeys(listed, False),
            "patternProperties": {pattern: part is not False for pattern, part in patterns.items()},
            "additionalProperties": False,
        }
        if not self._can_begin(unlisted, '{"'):
            closed = {"properties": dict.fromkeys(listed, True), "additionalProperties": False}
            schema["allOf"] = [*members(schema, "allOf"), closed]


def _listed(schema: Json) -> list[str]:
    return [*entries(schema, "properties"), *(name for name in members(schema, "required") if isinstance(name, str))]


def _pattern_of_names(names: Json, keywords: set[str]) -> str | None:
    """The one pattern that says all that `keywords` do, if there is one."""
    if keywords <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    if keywords <= {"pattern", "format"}:  # zod gives a format together with its pattern
        pattern = names.get("pattern", FORMAT_PATTERNS.get(str(names.get("format"))))
        return pattern if isinstance(pattern, str) else None
    return None


def _rename(schema: Json, old: str, new: str) -> None:
    """In its place, since the order of the keywords decides the order in which properties are written."""
    renamed = {new if keyword == old else keyword: value for keyword, value in schema.items()}
    schema.clear()
    schema.update(renamed)
