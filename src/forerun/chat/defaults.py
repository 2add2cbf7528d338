"""The sampling settings that apply where a request gives none."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from forerun.config import SamplingParams

RAW_MAX_TOKENS = 16
"""OpenAI's limit for a raw prompt, whose continuation has no turn to end."""


@dataclass(frozen=True)
class SamplingDefaults:
    """Both fields hold arguments of `SamplingParams`."""

    recommended: Mapping[str, Any] = field(default_factory=dict)
    """The model's own, from its `generation_config.json`."""
    stated: Mapping[str, Any] = field(default_factory=dict)
    """Those that the user chose for all requests, such as a command's flags. They override the model's."""

    def params(self, given: Mapping[str, Any], max_tokens: int | None = None) -> SamplingParams:
        """A request's settings, from those that it has `given`. `max_tokens` applies if nothing else sets a limit.

        A choice is greedy unless the request or the user gives a temperature.
        """
        chosen = {**self.stated, **given}
        params = SamplingParams(**{"max_tokens": max_tokens, **self.recommended, **chosen})
        is_choice = params.constraint is not None and params.constraint.kind == "choice"
        return replace(params, temperature=0.0) if is_choice and "temperature" not in chosen else params
