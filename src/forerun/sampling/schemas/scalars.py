"""The keywords of strings and numbers, in the forms that llguidance enforces."""

import math
from typing import Any

from forerun.sampling.schemas.document import Json, members, unenforceable

_ENFORCED_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-V[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
FORMAT_PATTERNS = {"base64": _BASE64, "byte": _BASE64, "uuid": _UUID.replace("V", "[1-8]")}
FORMAT_PATTERNS |= {f"uuid{version}": _UUID.replace("V", version) for version in "12345678"}
_DECIMAL_OPENING = "^(?!^[-+.]*$)[+-]?0*"  # how pydantic 2.12 begins the pattern of a Decimal
_ANY_DECIMAL = _DECIMAL_OPENING + r"\d*\.?\d*$"

_EXACT = 2**53  # llguidance holds numbers as doubles,
_WIDEST = 2**63 - 1024  # and their whole parts as 64-bit integers, of which this is the largest double


def rewrite_string(schema: Json) -> None:
    """A format that is neither llguidance's nor in `FORMAT_PATTERNS` only annotates, as the standard has it."""
    name = schema.get("format")
    if isinstance(name, str) and name not in _ENFORCED_FORMATS:
        del schema["format"]
        if name in FORMAT_PATTERNS:
            schema.setdefault("pattern", FORMAT_PATTERNS[name])
    if schema.get("pattern") == _ANY_DECIMAL:
        schema["pattern"] = r"^[+-]?(\d+\.?\d*|\.\d+)$"


def without_decimal_strings(branches: list[Any]) -> list[Any]:
    """pydantic offers a Decimal as a number or as a string, whose pattern can look ahead. The number is enough."""
    schemas = [branch for branch in branches if isinstance(branch, dict)]
    if not any(schema.get("type") == "number" for schema in schemas):
        return branches
    dropped = {id(schema) for schema in schemas if str(schema.get("pattern")).startswith(_DECIMAL_OPENING)}
    return [branch for branch in branches if id(branch) not in dropped]


def rewrite_number(schema: Json) -> None:
    """Move each large bound inwards, to the nearest that llguidance holds exactly."""
    for value in schema.get("const"), *members(schema, "enum"):
        if isinstance(value, int) and abs(value) > _EXACT and (abs(value) > 2**1000 or float(value) != value):
            raise unenforceable(f"a const or enum has the number {str(value)[:40]}, which a double does not hold")
    for keyword, outwards in ("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1):
        bound = schema.get(keyword)
        if not isinstance(bound, int | float) or abs(bound) < _EXACT:
            continue
        if bound * outwards < -_WIDEST:
            raise unenforceable(f"its {keyword} leaves only numbers beyond 64 bits")
        inner = float(max(-_WIDEST, min(bound, _WIDEST)))
        beyond = inner > bound if outwards > 0 else inner < bound
        if beyond or (inner == bound and keyword.startswith("exclusive")):
            inner = math.nextafter(inner, -outwards * math.inf)
        schema[keyword] = int(inner)
