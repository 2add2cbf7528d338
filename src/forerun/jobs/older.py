"""Recognizes the answers of Forerun 0.1, whose fingerprints were single hashes in one of two schemes.

Both left out the settings that had their defaults. So the names and defaults here are those of that release, and stay.

Such a job resumes with that release's defaults (see `Format.reader`), and its template's date is the day on which its
output was last written. Its records hold no hash of the model's files or of `verification`, so a change of those is
noticed only from the first new answer on.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.chat.asking import Asking
from forerun.chat.defaults import SamplingDefaults
from forerun.compat.rows import FOREIGN_SETTINGS
from forerun.config import EngineConfig
from forerun.files import Row
from forerun.jobs.fingerprints import SPEED_ONLY, Command, digest
from forerun.jobs.format import Outcome

_FIRST_ENGINE_DEFAULTS = {"revision": None, "chat_template": None, "dtype": "auto", "quantization": None}
_ENGINE_DEFAULTS = _FIRST_ENGINE_DEFAULTS | {
    "kv_cache_dtype": "auto",
    "load_format": "auto",
    "allow_control_tokens": False,
    "tokenizer": None,
    "tokenizer_revision": None,
    "hf_overrides": None,
}
_SAMPLING_DEFAULTS = {
    "n": 1,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "min_tokens": 0,
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
    "ignore_eos": False,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
"""The others were None, and `max_tokens` was 16."""
_UNSET_STRUCTURED_OUTPUTS = {
    **dict.fromkeys(("json", "regex", "choice", "grammar", "json_object", "whitespace_pattern", "structural_tag")),
    "disable_any_whitespace": False,
    "disable_additional_properties": False,
}
_LIMITS_TRIED = 4


class OlderAnswers:
    """Of one job. `answered` are its rows that have a record of those schemes."""

    def __init__(
        self, command: Command, config: EngineConfig, asking: Asking, answered: Sequence[tuple[Row, Outcome]]
    ) -> None:
        shared = {"model": command.model, "system": asking.system, "raw": asking.raw} | _sampling(asking.sampling)
        shared |= {"effort": asking.effort} if asking.effort else {}
        template = None if asking.raw else hashlib.sha256(json.dumps(command.template).encode()).hexdigest()
        self._first = shared | _engine(config, _FIRST_ENGINE_DEFAULTS)
        self._second = shared | _engine(config, _ENGINE_DEFAULTS) | {"chat_template": template, "scheme": 2}

        # The limit may have been raised since. The answers that it cut short tell what it was.
        lengths = Counter(outcome.longest for _, outcome in answered if outcome.truncated)
        limits = [command.max_tokens, *(length for length, _ in lengths.most_common(_LIMITS_TRIED))]
        fitting = (limit for row, outcome in answered[:1] for limit in limits if self._scheme(row, outcome, limit))
        self.max_tokens = next(fitting, command.max_tokens)
        """The flag's value when they were written."""

    def scheme_of(self, row: Row, outcome: Outcome) -> int | None:
        """1 or 2, or None if the answer is not that of this row and these settings."""
        return self._scheme(row, outcome, self.max_tokens)

    def _scheme(self, row: Row, outcome: Outcome, max_tokens: int | None) -> int | None:
        limit = {} if max_tokens == 16 else {"max_tokens": max_tokens}
        # The first scheme knew a template by its file's name, and no setting of another API.
        for scheme, settings, unread in (2, self._second, ()), (1, self._first, FOREIGN_SETTINGS):
            request = {name: value for name, value in row.request.items() if name not in (*SPEED_ONLY, *unread)}
            if digest([settings | limit, request])[:16] == outcome.fingerprint:
                return scheme
        return None


def changed_flags(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling flags that Forerun 0.1 could tell from flags that were not typed."""
    return {name: value for name, value in sampling.items() if value != _SAMPLING_DEFAULTS.get(name)}


def _sampling(flags: Mapping[str, Any]) -> dict[str, Any]:
    params = SamplingDefaults().params(flags)
    hashed = changed_flags({name: getattr(params, name) for name in flags if name not in (*SPEED_ONLY, "max_tokens")})
    if "structured_outputs" in hashed:
        hashed["structured_outputs"] = _UNSET_STRUCTURED_OUTPUTS | flags["structured_outputs"]
    return hashed


def _engine(config: EngineConfig, defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, default in defaults.items() if (value := getattr(config, name)) != default}
