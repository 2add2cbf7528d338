"""Reads a model's JSON files, so that a wrong value is named before it can become a wrong result."""

import json
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.errors import ModelError

MOST_WIDTH = 2**24


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Mend it, or download the model again.") from error
    if not isinstance(values, dict):
        raise ModelError(f"{path} must hold a JSON object. Mend it, or download the model again.")
    return values


@dataclass(frozen=True)
class Fields:
    """A JSON object. A field that is null counts as absent, and one with no default is required."""

    values: dict[str, Any]
    origin: str
    """Names the object in messages."""

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            raise self.invalid(key, f"a whole number, at least {least}")
        return value

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = MOST_WIDTH) -> int:
        """A whole number that memory or work grows with."""
        value = self.integer(key, default, least)
        if value > most:
            raise ModelError(f"{key} in {self.origin} is {value:,}, but Forerun supports at most {most:,}.")
        return value

    def integers(self, key: str, default: list[int]) -> list[int]:
        values = self.get(key, default)
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self.invalid(key, "a list of whole numbers")
        return values

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != count or not all(map(_is_positive, values)):
            raise self.invalid(key, f"a list of {count} positive numbers")
        return [float(value) for value in values]

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_positive(value):
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def section(self, key: str) -> "Fields":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Fields(value, f"{key} in {self.origin}")

    def allow_only(self, key: str, supported: Collection[Any]) -> None:
        """Refuse a field that, with any other value, asks for arithmetic that we lack."""
        if self.get(key) is not None and self.values[key] not in list(supported):
            raise ModelError(
                f"{self.origin} sets {key} to {json.dumps(self.values[key])}, which Forerun does not implement "
                f"(it supports {', '.join(map(json.dumps, supported))}). Choose another model."
            )

    def invalid(self, key: str, expected: str) -> ModelError:
        found = "it is missing" if self.get(key) is None else f"it is {json.dumps(self.values[key])}"
        return ModelError(f"{key} in {self.origin} must be {expected}, but {found}. Mend the file or fetch it again.")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= sys.float_info.max
