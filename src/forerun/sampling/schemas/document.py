"""A schema's references, and the bound on the work of following them."""

from typing import Any
from urllib.parse import unquote

from forerun.errors import InputError

Json = dict[str, Any]

_MOST_STEPS = 60_000  # Without references, a schema of the largest size takes a third of them.


def unenforceable(cause: str) -> InputError:
    return InputError(f"The JSON schema cannot be enforced: {cause}. Correct or simplify it.")


def members(schema: Json, *keywords: str) -> list[Any]:
    """What the lists under `keywords` hold. One that is not a list is left for llguidance to refuse."""
    return [each for keyword in keywords if isinstance(schema.get(keyword), list) for each in schema[keyword]]


def entries(schema: Json, keyword: str) -> Json:
    """The object under `keyword`, or an empty one."""
    found = schema.get(keyword)
    return found if isinstance(found, dict) else {}


def optional_properties(schema: Json) -> int:
    """llguidance's work for each token grows with the square of this count."""
    return len(entries(schema, "properties").keys() - set(map(str, members(schema, "required"))))


def is_pointer(reference: Any) -> bool:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


class Document:
    """A whole schema. Nothing changes it, so a part of it can be known by its `id`."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self._steps = 0

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise unenforceable("its references, alternatives and patterns multiply into too many parts")

    def target(self, pointer: str) -> Any:
        """None if there is no such part."""
        found: Any = self.root
        try:
            for name in unquote(pointer).split("/")[1:]:
                found = found[int(name) if isinstance(found, list) else name.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return found
