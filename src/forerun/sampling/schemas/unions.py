"""Whether the branches of a `oneOf` exclude each other, which makes it an `anyOf`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.sampling.schemas.document import Document, Json, entries, is_pointer, members

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_OWN_KEYWORDS = {"const", "enum", "properties"}


@dataclass(frozen=True)
class _Option:
    """One way to fit a branch. Only some of its keywords are read, so it may admit less than it seems to."""

    branch: int
    schema: Json

    def admits(self, kind: str) -> bool:
        declared = self.schema.get("type", _TYPES)
        names = [declared] if isinstance(declared, str) else declared if isinstance(declared, list) else _TYPES
        constants = _constants(self.schema)
        typed = kind in names or (kind == "number" and "integer" in names)
        return typed and (constants is None or any(type_name == kind for type_name, _ in constants))

    @property
    def is_untyped_object(self) -> bool:
        return "type" not in self.schema and "properties" in self.schema and _constants(self.schema) is None


def deciding_properties(document: Document, branches: Sequence[Any]) -> frozenset[str] | None:
    """What objects must have so that no value fits two branches, or None if that cannot be shown.

    Branches can differ by type, by constant, or by the constant of a property, as a discriminated union's do. An
    option that lists such a property and no type must then be written as an object.
    """
    options = [_Option(place, each) for place, branch in enumerate(branches) for each in _options(document, branch)]
    needed: frozenset[str] = frozenset()
    objects = [option for option in options if option.admits("object")]
    if len({option.branch for option in objects}) > 1:
        tag = next((name for name in entries(objects[0].schema, "properties") if _tells(document, objects, name)), None)
        if tag is None:
            return None
        if not all(option.schema.get("type") and tag in members(option.schema, "required") for option in objects):
            needed = frozenset({tag})
    for kind in _TYPES[:-1]:
        fitting = [option for option in options if option.admits(kind)]
        unwritten = needed and all(option.is_untyped_object for option in fitting)
        contested = not unwritten and len({option.branch for option in fitting}) > 1
        if contested and not _apart(((option.branch, option.schema) for option in fitting), kind):
            return None
    return needed


def _tells(document: Document, objects: Sequence[_Option], name: str) -> bool:
    """Whether the value of the property `name` tells the branch."""
    parts = ((option.branch, entries(option.schema, "properties").get(name, True)) for option in objects)
    return _apart((branch, each) for branch, part in parts for each in _options(document, part))


def _apart(schemas: Iterable[tuple[int, Json]], kind: str | None = None) -> bool:
    """Whether each schema lists its values, and no two branches share one, or none of the type `kind`."""
    owners: dict[tuple[str, Any], int] = {}
    for branch, schema in schemas:
        constants = _constants(schema)
        if constants is None:
            return False
        if any(owners.setdefault(each, branch) != branch for each in constants if kind in (None, each[0])):
            return False
    return True


def _constants(schema: Json) -> list[tuple[str, Any]] | None:
    """The type and value of each constant. All arrays count as one, and so do all objects."""
    if "const" not in schema and "enum" not in schema:
        return None
    return [_typed(value) for value in ([schema["const"]] if "const" in schema else members(schema, "enum"))]


def _typed(value: Any) -> tuple[str, Any]:
    match value:
        case bool():
            return "boolean", value
        case int() | float():
            return "number", value
        case str():
            return "string", value
        case None:
            return "null", None
    return "array" if isinstance(value, list) else "object", None


def _options(document: Document, schema: Any) -> list[Json]:
    """Schemas that between them admit whatever `schema` does, found behind its references and alternatives."""
    found: list[Json] = []
    pending, seen = [schema], set()
    while pending:
        each = pending.pop()
        document.spend()
        if each is False or id(each) in seen:
            continue
        seen.add(id(each))
        if not isinstance(each, dict):
            found.append({})
        elif _OWN_KEYWORDS & each.keys():
            document.spend(len(members(each, "enum")))
            found.append(each)
        elif is_pointer(each.get("$ref")):
            pending.append(document.target(each["$ref"]))
        elif inner := members(each, "anyOf") or members(each, "oneOf") or members(each, "allOf")[-1:]:
            pending += inner
        else:
            found.append(each)
    return found
