"""The drafters that are published for a model and read its hidden states, by what their configs say they are."""

import re

from forerun.config.model_fields import Fields
from forerun.drafters.published.base import Published
from forerun.drafters.published.dflash import DFlash
from forerun.drafters.published.dflash2 import DFlash2
from forerun.drafters.published.dspark import DSpark
from forerun.drafters.published.eagle3 import Eagle3
from forerun.drafters.published.gemma4_assistant import Gemma4Assistant
from forerun.drafters.published.gemma4_dspark import Gemma4DSpark
from forerun.drafters.published.multi_token import MultiToken, Qwen4MultiToken
from forerun.errors import ModelError

__all__ = ["LAYOUTS", "Published", "layout_of"]

LAYOUTS: tuple[type[Published], ...] = (
    DFlash,
    DFlash2,
    DSpark,
    Eagle3,
    Gemma4Assistant,
    Gemma4DSpark,
    MultiToken,
    Qwen4MultiToken,
)

_DRAFTERS = re.compile("Assistant|DFlash|DraftModel|DSpark|Eagle|Medusa|MTP|Speculator", re.IGNORECASE)


def layout_of(name: str, config: Fields) -> type[Published] | None:
    """None for a model that stands by itself. `model_type` says nothing here: it is often just the layers' family."""
    for kind in LAYOUTS:
        if kind.claims(config):
            return kind
    layout = config.get("speculators_model_type") or config.get("architectures")
    if config.get("speculators_model_type") or _DRAFTERS.search(str(layout)):
        known = (each for kind in LAYOUTS for each in (*kind.architectures, *kind.speculators_types))
        raise ModelError(
            f"{name} is a drafter of the layout {layout!r}, which Forerun does not implement. "
            f"Choose one whose architectures or speculators_model_type is among these: {', '.join(known)}."
        )
    return None
