"""How a batch job tells whether an earlier answer belongs to the same row, model and settings."""

import dataclasses
import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from forerun.cli.turns import Asking
from forerun.config import EngineConfig, SamplingParams
from forerun.files import Row
from forerun.files.foreign import FOREIGN_SETTINGS
from forerun.text.tokenizer import read_chat_template

_FIRST_SHAPED_THE_TEXT = ("revision", "chat_template", "dtype", "quantization")
_SHAPES_THE_TEXT = (
    *_FIRST_SHAPED_THE_TEXT,
    "kv_cache_dtype",
    "load_format",
    "allow_control_tokens",
    "tokenizer",
    "tokenizer_revision",
    "hf_overrides",
)
"""Settings of the engine, beside the model, that a job may not change half way."""
_SPEED_ONLY = ("speculate", "prediction")


class Fingerprints:
    """Hashes of all that decides a row's answer."""

    def __init__(self, config: EngineConfig, params: SamplingParams, asking: Asking) -> None:
        prompting = {"system": asking.system, "raw": asking.raw} | ({"effort": asking.effort} if asking.effort else {})
        template = {
            "chat_template": None if asking.raw else hashlib.sha256(json.dumps(_template(config)).encode()).hexdigest()
        }
        self._settings = _settings(config, params, _SHAPES_THE_TEXT) | prompting | template | {"scheme": 2}
        self._first_settings = _settings(config, params, _FIRST_SHAPED_THE_TEXT) | prompting

    def of(self, row: Row) -> str:
        return _hash(self._settings, row, without=_SPEED_ONLY)

    def by_first_scheme(self, row: Row) -> str:
        """As records of the first scheme have it, which knew a template by its file's name and no foreign setting."""
        return _hash(self._first_settings, row, without=_SPEED_ONLY + FOREIGN_SETTINGS)


def _settings(config: EngineConfig, params: SamplingParams, of_the_engine: Collection[str]) -> dict[str, Any]:
    """Defaults are left out, so that a release with a new setting can resume an old job."""
    folder = Path(config.model)
    settings = {"model": str(folder.resolve()) if folder.exists() else config.model}
    unset = EngineConfig(model=config.model), SamplingParams()
    sampling = [field.name for field in dataclasses.fields(params) if field.name not in _SPEED_ONLY]
    for given, default, names in zip((config, params), unset, (of_the_engine, sampling), strict=True):
        settings |= {name: getattr(given, name) for name in names if getattr(given, name) != getattr(default, name)}
    return settings


def _template(config: EngineConfig) -> Any:
    """The template that was given, or else that of a model's folder. A hub model's goes by its revision."""
    if config.chat_template is not None:
        return read_chat_template(config.chat_template)
    folder = Path(config.tokenizer or config.model)
    with suppress(OSError, ValueError, AttributeError):  # loading the model names what is wrong with its files
        if (own := folder / "chat_template.jinja").is_file():
            return own.read_text(encoding="utf-8")
        return json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template")
    return None


def _hash(settings: dict[str, Any], row: Row, without: Collection[str]) -> str:
    request = {name: value for name, value in row.request.items() if name not in without}
    return hashlib.sha256(json.dumps([settings, request], sort_keys=True, default=vars).encode()).hexdigest()[:16]
