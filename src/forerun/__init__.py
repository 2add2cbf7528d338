"""Forerun: speculative decoding that writes the same text as plain decoding, faster."""

from typing import TYPE_CHECKING, Any

from forerun.compat.engine_args import EngineArgs
from forerun.config import RequestOutputKind, SamplingParams, StructuredOutputsParams
from forerun.errors import ForerunError, GenerationError, InputError, ModelError
from forerun.outputs import CompletionOutput, RequestOutput, SpeculationStats, Update
from forerun.text.prompts import TextPrompt, TokensPrompt

if TYPE_CHECKING:
    from forerun.async_llm import AsyncLLM
    from forerun.llm import LLM

    AsyncLLMEngine = AsyncLLM

AsyncEngineArgs = EngineArgs

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "ForerunError",
    "GenerationError",
    "InputError",
    "ModelError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "SpeculationStats",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "Update",
]


def __getattr__(name: str) -> Any:
    # The engine loads on first use, so that settings can be checked, and refused, at once.
    if name == "LLM":
        from forerun.llm import LLM

        return LLM
    if name in ("AsyncLLM", "AsyncLLMEngine"):
        from forerun.async_llm import AsyncLLM

        return AsyncLLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
