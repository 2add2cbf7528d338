"""`hf_overrides`: changes to a model's config, as transformers would apply them."""

import logging
from typing import Any

from forerun.errors import InputError

logger = logging.getLogger(__name__)

_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_BESIDE_THE_SCALING = ("rope_theta", "partial_rotary_factor")


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Each key replaces the config's, except `text_config`, whose keys do so in turn."""
    if "quantization_config" in overrides:
        raise InputError("hf_overrides cannot set quantization_config, which describes the files. Leave it out.")
    text = config.get("text_config")
    for key in overrides:
        if isinstance(text, dict) and key not in config and (key in text or key in _ROPE_SECTIONS):
            raise InputError(f'This model has {key} in its text_config. Override it as {{"text_config": {{...}}}}.')
        if key not in (*config, *_ROPE_SECTIONS, *_BESIDE_THE_SCALING):
            logger.warning("hf_overrides sets %s, which the model's config does not have and may not use.", key)
    changed = _with_room_for_rope(config, overrides) | overrides
    if isinstance(text, dict) and isinstance(overrides.get("text_config"), dict):
        changed["text_config"] = overridden(text, overrides["text_config"])
    return changed


def _with_room_for_rope(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The two sections are names for one thing, so an override of either replaces both. The base stays as it was."""
    replaced = not overrides.keys().isdisjoint(_ROPE_SECTIONS)
    if not replaced and overrides.keys().isdisjoint(_BESIDE_THE_SCALING):
        return config
    changed = dict(config)
    for name in _ROPE_SECTIONS:
        section = config.get(name)
        if isinstance(section, dict) and not any(isinstance(each, dict) for each in section.values()):
            changed |= {key: value for key, value in section.items() if key in _BESIDE_THE_SCALING}
            scaling = {key: value for key, value in section.items() if key not in _BESIDE_THE_SCALING}
            changed[name] = None if replaced else scaling
    return changed
