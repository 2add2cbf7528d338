"""Forerun: speculative decoding that writes the same text as plain decoding, faster."""

from typing import TYPE_CHECKING, Any

from forerun.config import SamplingParams, StructuredOutputsParams
from forerun.errors import ForerunError, GenerationError, InputError, ModelError
from forerun.outputs import CompletionOutput, RequestOutput, SpeculationStats, Update

if TYPE_CHECKING:
    from forerun.llm import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "ForerunError",
    "GenerationError",
    "InputError",
    "ModelError",
    "RequestOutput",
    "SamplingParams",
    "SpeculationStats",
    "StructuredOutputsParams",
    "Update",
]


def __getattr__(name: str) -> Any:
    # The engine loads on first use, so that settings can be checked, and refused, at once.
    if name == "LLM":
        from forerun.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
