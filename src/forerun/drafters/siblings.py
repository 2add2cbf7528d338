"""Which small model drafts well for which target, and how it is fetched though nobody asked for it."""

import logging
import os
from dataclasses import replace
from typing import NamedTuple

from huggingface_hub import is_offline_mode

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.source import Hub
from forerun.config import EngineConfig
from forerun.ops.platform import Platform
from forerun.runtime.spec import ModelSpec

logger = logging.getLogger(__name__)

GENERAL_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GENERAL_LEAST_WEIGHTS = 0.34e9  # as for a sibling
_PATIENCE = 4.0  # seconds to wait for a hub that does not answer
_ADDED_TOKENS = 512  # that a fine-tune may have padded its vocabulary with


class _Sibling(NamedTuple):
    families: tuple[str, ...]
    vocab_size: int
    least_weights: float
    """That the target reads for one token: at least two and a half times what the sibling reads."""
    model: str


_SIBLINGS = (
    _Sibling(("gemma3",), 262144, 0.8e9, "google/gemma-3-270m-it"),
    _Sibling(("gemma4",), 262144, 8e9, "google/gemma-4-E2B-it"),
    _Sibling(("granite", "granitemoe"), 49152, 1.5e9, "ibm-granite/granite-3.1-1b-a400m-instruct"),
    _Sibling(("lfm2",), 65536, 1e9, "LiquidAI/LFM2-350M"),
    _Sibling(("llama",), 49152, _GENERAL_LEAST_WEIGHTS, GENERAL_DRAFTER),
    _Sibling(("llama",), 128256, 3.1e9, "meta-llama/Llama-3.2-1B-Instruct"),
    _Sibling(("olmo2", "olmo3"), 100278, 4e9, "allenai/OLMo-2-0425-1B-Instruct"),
    _Sibling(("qwen2",), 151936, 1.3e9, "Qwen/Qwen2.5-0.5B-Instruct"),
    _Sibling(("qwen3", "qwen3_moe"), 151936, 1.5e9, "Qwen/Qwen3-0.6B"),
    _Sibling(("qwen3_5", "qwen3_5_moe"), 248320, 2.3e9, "Qwen/Qwen3.5-0.8B"),
)


def sibling_of(spec: ModelSpec) -> str | None:
    """The hub id of the target's small sibling. It goes by shape, not by name, so that fine-tunes get it too."""
    weights = _active_weights(spec)
    for families, vocab_size, least_weights, model in _SIBLINGS:
        if spec.family in families and 0 <= spec.vocab_size - vocab_size <= _ADDED_TOKENS and weights >= least_weights:
            return model
    return None


def general_drafter_for(spec: ModelSpec, config: EngineConfig, platform: Platform) -> str | None:
    """The hub id of the general drafter, if the target is large enough to repay it and has it for no sibling."""
    pass_bytes = spec.pass_bytes(config.quantization or config.dtype_for(spec.dtype))
    is_large = _active_weights(spec) >= _GENERAL_LEAST_WEIGHTS and pass_bytes >= platform.general_drafter_bytes
    return GENERAL_DRAFTER if is_large and sibling_of(spec) != GENERAL_DRAFTER else None


def _active_weights(spec: ModelSpec) -> int:
    """Of a target's experts, only those that one token chooses count."""
    return spec.pass_flops // 2 + spec.output.size


def open_unasked(name: str, revision: str | None, target: Checkpoint) -> Checkpoint:
    """Says so before the hub is asked. Whoever runs a local model has not chosen to tell the hub who they are."""
    hub = replace(target.source.hub, token=False) if target.is_local else target.source.hub
    if not (is_offline_mode() or os.path.isdir(name) or _is_cached(name, revision, hub)):
        logger.info(
            "Fetching %s from the Hugging Face hub%s, to draft for %s. To decline, set speculative_model "
            "(--speculative-model) to '[ngram]', or HF_HUB_OFFLINE to 1.",
            *(name, ", without your token" if target.is_local else "", target.name),
        )
    return Checkpoint.open(name, revision, _PATIENCE, hub)


def _is_cached(name: str, revision: str | None, hub: Hub) -> bool:
    if not hub.has_small_files(name, revision):
        return False
    return all(path.is_file() for path in Checkpoint.open(name, revision, hub=hub).weight_paths)
