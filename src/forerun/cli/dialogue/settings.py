"""The settings that `/set` changes, under the names of their flags."""

import json
from contextlib import suppress
from typing import Any

from forerun.chat.asking import Asking
from forerun.chat.defaults import SamplingDefaults
from forerun.chat.thoughts import Effort
from forerun.config import SamplingParams
from forerun.config.validation import checked, documented, refuse_unknown

NOT_FOR_CHAT = ("n", "logprobs", "prompt_logprobs")
_SAMPLING = (*(name for name in documented(SamplingParams) if name not in NOT_FOR_CHAT), "structured_outputs")


def settings_of(asking: Asking) -> dict[str, Any]:
    """Those that the user has given."""
    settings = {"system": asking.system, "reasoning_effort": asking.effort, **asking.sampling}
    return {name: value for name, value in settings.items() if value is not None}


def changed(asking: Asking, changes: dict[str, Any]) -> Asking:
    """`asking` with these settings, which are checked. None returns one to its default."""
    refuse_unknown(changes, ("system", "reasoning_effort", *_SAMPLING), "setting")
    sampling = {name: value for name, value in (settings_of(asking) | changes).items() if value is not None}
    system = checked("system", sampling.pop("system", None), str | None)
    effort = checked("reasoning_effort", sampling.pop("reasoning_effort", None), Effort | None)
    SamplingDefaults().params(sampling)  # for its refusals
    return Asking(system=system, effort=effort, sampling=sampling)


def read_change(words: str) -> dict[str, Any]:
    """From what follows `/set`: a name and its value, or a name alone."""
    name, text, *_ = *words.split(maxsplit=1), ""
    name = name.lstrip("-").replace("-", "_")
    if name in ("system", "prediction") or (name == "stop" and not text.startswith(('"', "["))):
        return {name: text or None}
    for read in (json.loads, float):
        with suppress(ValueError, RecursionError):
            return {name: read(text)}
    return {name: text or None}
