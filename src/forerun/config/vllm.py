"""Arguments of vLLM that are no fields of `EngineConfig`, so that its scripts and command lines run unchanged."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.config.fields import checked, shown
from forerun.errors import InputError

logger = logging.getLogger("forerun.config")


@dataclass(frozen=True)
class VllmArgument:
    kind: type
    """bool, int, float or str."""
    reason: str = ""
    """Why it has no effect, and why values outside `allowed` are refused."""
    allowed: tuple[Any, ...] | None = None
    speculative_key: str | None = None
    """The key of `speculative_config` that it sets, if it does have an effect."""


_ONLY_TENSORS = VllmArgument(int, "a model is split by tensor_parallel_size alone", allowed=(1,))
_NO_LOGS = VllmArgument(bool, "neither requests nor periodic statistics are logged")

VLLM_ARGUMENTS: dict[str, VllmArgument] = {
    "ngram_prompt_lookup_min": VllmArgument(int, speculative_key="prompt_lookup_min"),
    "ngram_prompt_lookup_max": VllmArgument(int, speculative_key="prompt_lookup_max"),
    "pipeline_parallel_size": _ONLY_TENSORS,
    "data_parallel_size": _ONLY_TENSORS,
    "disable_custom_all_reduce": VllmArgument(bool, "ranks always gather, then sum in order"),
    "trust_remote_code": VllmArgument(bool, "a model's own code is never run"),
    "max_seq_len_to_capture": VllmArgument(int, "a CUDA graph serves every length"),
    "swap_space": VllmArgument(float, "preempted requests are recomputed"),
    "cpu_offload_gb": VllmArgument(float, "weights stay on the device that runs them"),
    "block_size": VllmArgument(int, "a page always holds 16 tokens"),
    "use_v2_block_manager": VllmArgument(bool, "there is one page manager"),
    "enable_chunked_prefill": VllmArgument(bool, "long prompts always go in chunks"),
    "disable_log_stats": _NO_LOGS,
    "disable_log_requests": _NO_LOGS,
    "speculative_disable_by_batch_size": VllmArgument(int, "the controller backs off by itself"),
    "guided_decoding_backend": VllmArgument(str, "structured output always uses llguidance"),
    "kv_cache_dtype": VllmArgument(str, "the cache is stored as dtype says", allowed=("auto",)),
    "tokenizer_mode": VllmArgument(str, "the model's fast tokenizer is used", allowed=("auto", "hf")),
    "task": VllmArgument(str, "Forerun only generates text", allowed=("auto", "generate")),
}


def translate_vllm_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` with those in the table mapped, or dropped with one notice for all. None stands for not given."""
    ours = {name: value for name, value in arguments.items() if name not in VLLM_ARGUMENTS}
    dropped = []
    for name, value in arguments.items():
        argument = VLLM_ARGUMENTS.get(name)
        if argument is None or value is None:
            continue
        value = checked(name, value, argument.kind)
        if argument.allowed is not None and value not in argument.allowed:
            allowed = " or ".join(map(repr, argument.allowed))
            raise InputError(f"{name} must be {allowed}, not {shown(value)}: {argument.reason}.")
        if argument.speculative_key is None:
            dropped.append(f"{name} ({argument.reason})")
            continue
        dictionary = checked("speculative_config", ours.get("speculative_config") or {}, dict[str, Any])
        if dictionary.setdefault(argument.speculative_key, value) != value:
            raise InputError(f"{name} and speculative_config's {argument.speculative_key} differ. Give only one.")
        ours["speculative_config"] = dictionary
    if dropped:
        logger.info("These vLLM arguments have no effect here: %s.", "; ".join(dropped))
    return ours
