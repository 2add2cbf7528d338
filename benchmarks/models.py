"""The models that are measured, and how they are loaded."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from benchmarks.settings import Settings
from forerun import LLM
from forerun.files import Row

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMOL_3B = "HuggingFaceTB/SmolLM3-3B"
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LARGE = (SMOL_1_7B, SMOL_3B, OLMO, GRANITE)

BF16, Q4_K_M = "BF16", "Q4_K_M"
_ON_LOADING = ("int8", "int4")
_SHORT_NAMES = {OLMO: "OLMo-2-1B", GRANITE: "Granite-3.1-1B"}


def short_name(model: str) -> str:
    return _SHORT_NAMES.get(model) or model.rpartition("/")[2].removesuffix("-Instruct")


def weights_at(settings: Settings, bits: int) -> str:
    """Four bits are a file that llama.cpp can run too, if it is there to write one."""
    return BF16 if bits == 16 else Q4_K_M if settings.llama_cpp else "int4"


def engine_arguments(settings: Settings, model: str, weights: str) -> dict[str, Any]:
    """`weights` is BF16 for the checkpoint as it is, one of Forerun's quantizations, or a type of GGUF file."""
    if weights == BF16 or weights in _ON_LOADING:
        return {"model": model, "quantization": None if weights == BF16 else weights, "device": "cpu"}
    assert settings.llama_cpp is not None
    return {"model": str(settings.llama_cpp.file(model, weights)), "quantization": None, "device": "cpu"}


def load(settings: Settings, model: str, weights: str, **arguments: Any) -> LLM:
    return LLM(**engine_arguments(settings, model, weights), **arguments)


def without_thinking(model: str, rows: Sequence[Row]) -> list[Row]:
    """SmolLM3's template reads this switch from the system message, so it reaches both engines in the same way."""
    if model != SMOL_3B:
        return list(rows)
    return [
        dataclasses.replace(row, request=row.request | {"system": f"{row.request.get('system', '')}/no_think"})
        for row in rows
    ]
