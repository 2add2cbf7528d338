"""A drafter that the `speculators` package saved names its target, so its folder can stand for the pair."""

from dataclasses import replace

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.config.model_fields import Fields
from forerun.errors import InputError, ModelError


def open_target(config: EngineConfig) -> tuple[EngineConfig, Checkpoint]:
    """The settings' model. If that is such a drafter, its target, and the settings that name the two apart."""
    checkpoint = Checkpoint.of(config)
    fields, name = Fields(checkpoint.config, checkpoint.config_origin), config.model
    if fields.get("speculators_model_type") is None and fields.get("backbone_hidden_size") is None:  # or an assistant
        return config, checkpoint
    way_out = f"To choose the target yourself, give it as the model and {name} as speculative_model."
    target = fields.section("speculators_config").section("verifier").get("name_or_path")
    if not isinstance(target, str):
        raise ModelError(f"{name} is a drafter that does not name its target. {way_out}")
    if config.speculation.model not in ("auto", None):
        raise InputError(f"{name} is a drafter for {target}, but speculative_model names another. Give only one.")
    config = replace(config, model=target, revision=None, speculative_config=_drafter_settings(config))
    try:
        return config, Checkpoint.of(config)
    except ModelError as error:
        raise ModelError(f"{name} is a drafter for {target}, which cannot be used. {error} {way_out}") from error


def _drafter_settings(config: EngineConfig) -> dict[str, object] | None:
    if config.speculation.model is None:
        return config.speculative_config
    revision = {"revision": config.revision} if config.revision else {}
    return (config.speculative_config or {}) | revision | {"model": config.model}
