"""How a batch job tells whether an earlier answer belongs to the same row, model and settings."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, Self

from forerun.chat.asking import Asking
from forerun.compat.rows import TOKEN_LIMITS
from forerun.config import EngineConfig
from forerun.jobs.model_files import ModelFiles
from forerun.text.tokenizer import read_chat_template

SPEED_ONLY = ("speculate", "prediction")
_SHAPES_THE_TEXT = (
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "hf_overrides",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "load_format",
    "allow_control_tokens",
)
"""Settings of the engine, beside the model and its template, that a job may not change half way."""

_STORED = re.compile(
    r"3-(?P<asked>\w{16}(\.\w{8}){4})-(?P<files>\w{8}(\.\w{8}){2})?-(?P<max_tokens>\d{1,20})?-(?P<day>\d{8})(?P<older>-older)?"
)
"""The third scheme. The first two were one hash each, and `forerun.jobs.older` reads them."""


class Asked(NamedTuple):
    """Hashes of what the command and the row ask for, each on its own so that a refusal can name what changed."""

    row: str
    model: str
    template: str
    flags: str
    verification: str


class Origin(NamedTuple):
    """What a job keeps from its first run."""

    day: date
    """The date that the template writes."""
    older: bool = False
    """Whether Forerun 0.1 began it, whose defaults then hold."""


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """All that decided a row's answer. Each record holds its own, so the output is a job's only memory."""

    asked: Asked
    files: ModelFiles | None
    """Unknown for an answer of Forerun 0.1."""
    max_tokens: int | None
    """The row's or the flag's. It is in no hash, since it may be raised."""
    origin: Origin

    def __str__(self) -> str:
        limit = "" if self.max_tokens is None else self.max_tokens
        day = self.origin.day.isoformat().replace("-", "")
        return f"3-{'.'.join(self.asked)}-{'.'.join(self.files or ())}-{limit}-{day}" + "-older" * self.origin.older

    @classmethod
    def parse(cls, stored: str) -> Self | None:
        """None for one of another scheme."""
        if found := _STORED.fullmatch(stored):
            with suppress(ValueError):
                return cls(
                    Asked(*found["asked"].split(".")),
                    ModelFiles(*found["files"].split(".")) if found["files"] else None,
                    int(found["max_tokens"]) if found["max_tokens"] else None,
                    Origin(date.fromisoformat(found["day"]), bool(found["older"])),
                )
        return None


class Command:
    """The part of a fingerprint that a job's rows share. Defaults are left out, so a release may add settings."""

    def __init__(self, config: EngineConfig, asking: Asking) -> None:
        unset, path = EngineConfig(model=config.model), Path(config.model)
        self.model = str(path.resolve()) if path.exists() else config.model
        self.template = None if asking.raw else _template(config)
        self.max_tokens: int | None = asking.sampling.get("max_tokens")
        flags = {name: value for name in _SHAPES_THE_TEXT if (value := getattr(config, name)) != getattr(unset, name)}
        flags |= {name: value for name, value in asking.sampling.items() if name not in (*SPEED_ONLY, "max_tokens")}
        flags |= {"system": asking.system, "raw": asking.raw, "effort": asking.effort}
        self._hashes = [
            digest(each)[:8] for each in (self.model, self.template, flags, config.speculation.verification)
        ]

    def asked(self, settings: Mapping[str, Any]) -> Asked:
        """For the row that has these `settings`."""
        unhashed = (*SPEED_ONLY, *_limits_in(settings))
        row = digest({name: value for name, value in settings.items() if name not in unhashed})
        return Asked(row[:16], *self._hashes)


def token_limit(settings: Mapping[str, Any], otherwise: int | None) -> int | None:
    """The most tokens that a row's `settings` allow."""
    limit = next(iter(_limits_in(settings).values()), otherwise)
    return None if limit == -1 else limit


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _limits_in(settings: Mapping[str, Any]) -> dict[str, int]:
    """Nothing if they are bad or disagree: they then stay in the row's hash, so that mending them is a change."""
    limits = {name: settings[name] for name in TOKEN_LIMITS if settings.get(name) is not None}
    are_valid = all(type(limit) is int and -1 <= limit < 2**63 for limit in limits.values())
    return limits if are_valid and len(set(limits.values())) == 1 else {}


def _template(config: EngineConfig) -> Any:
    """The template that was given, or else that of a model's folder. A hub model's is among its `ModelFiles`."""
    if config.chat_template is not None:
        return read_chat_template(config.chat_template)
    folder = Path(config.tokenizer or config.model)
    with suppress(OSError, ValueError, AttributeError):  # loading the model names what is wrong with its files
        if (own := folder / "chat_template.jinja").is_file():
            return own.read_text(encoding="utf-8")
        return json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template")
    return None
