"""Loads the model for a command."""

from forerun.cli.terminal import notice
from forerun.config import EngineConfig, SamplingParams
from forerun.errors import InputError
from forerun.llm import LLM, start_engine


def load(config: EngineConfig, raw: bool = True) -> LLM:
    """Call this only once every argument and file has been checked: it takes seconds to minutes.

    Unless prompts are `raw` anyway, the user is told if the model has no chat template.
    """

    llm = LLM.around(start_engine(config))
    if not raw and not llm.engine.tokenizer.has_chat_template:
        notice("This model has no chat template, so it continues each prompt as raw text.", style="yellow")
    return llm


def require_speculation(config: EngineConfig, params: SamplingParams) -> None:
    """Refuse to compare plain decoding with itself."""
    if config.load_format == "dummy":
        raise InputError("Random weights say nothing about speculation. To time a shape, use: forerun doctor --time")
    if config.speculation.model is None or not params.speculate:
        raise InputError("With speculation off there is nothing to compare. Leave out the flag that turns it off.")
