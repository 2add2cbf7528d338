"""Arguments of vLLM that are no fields of `EngineConfig`, so that its scripts and command lines run unchanged."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.config.validation import checked, require_idle
from forerun.errors import InputError

logger = logging.getLogger("forerun.config")


@dataclass(frozen=True)
class VllmArgument:
    kind: Any
    reason: str = ""
    """Why it has no effect, and why values outside `allowed` are refused."""
    allowed: tuple[Any, ...] | None = None
    speculative_key: str | None = None
    """The key of `speculative_config` that it sets, if it does have an effect."""


_ONLY_TENSORS = VllmArgument(int, "a model is split by tensor_parallel_size alone", allowed=(1,))
_ONE_ADAPTER = "an adapter is loaded as the model, one for each engine"
_NO_LOGS = VllmArgument(bool, "neither requests nor periodic statistics are logged")

VLLM_ARGUMENTS: dict[str, VllmArgument] = {
    "ngram_prompt_lookup_min": VllmArgument(int, speculative_key="prompt_lookup_min"),
    "ngram_prompt_lookup_max": VllmArgument(int, speculative_key="prompt_lookup_max"),
    "spec_method": VllmArgument(str, speculative_key="method"),
    "spec_model": VllmArgument(str, speculative_key="model"),
    "spec_tokens": VllmArgument(int, speculative_key="num_speculative_tokens"),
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
    "enable_log_requests": _NO_LOGS,
    "async_scheduling": VllmArgument(bool, "there is one scheduler"),
    "compilation_config": VllmArgument(int | dict[str, Any], "torch.compile is not used"),
    "limit_mm_per_prompt": VllmArgument(dict[str, Any], "prompts are only text"),
    "enable_lora": VllmArgument(bool, _ONE_ADAPTER, allowed=(False,)),
    "skip_tokenizer_init": VllmArgument(bool, "the tokenizer is always loaded", allowed=(False,)),
    "reasoning_parser": VllmArgument(str, "chat tells the format of thoughts from the template"),
    "runner": VllmArgument(str, "Forerun only generates text", allowed=("auto", "generate")),
    "speculative_disable_by_batch_size": VllmArgument(int, "the controller backs off by itself"),
    "guided_decoding_backend": VllmArgument(str, "structured output always uses llguidance"),
    "tokenizer_mode": VllmArgument(str, "the model's fast tokenizer is used", allowed=("auto", "hf")),
    "task": VllmArgument(str, "Forerun only generates text", allowed=("auto", "generate")),
}


def require_plain_request(*, lora_request: Any = None, priority: Any = None, content_format: Any = None) -> None:
    """vLLM's arguments of `generate` and `chat` are taken with the values at which they change nothing."""
    require_idle("lora_request", lora_request, (None,), _ONE_ADAPTER)
    for each in priority if isinstance(priority, list | tuple) else [priority]:
        require_idle("priority", each, (0,), "requests run in the order in which they come")
    require_idle("chat_template_content_format", content_format, ("auto", "string"), "templates get content as text")


def translate_vllm_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` with those in the table mapped, or dropped with one notice for all. None stands for not given."""
    ours = {name: value for name, value in arguments.items() if name not in VLLM_ARGUMENTS}
    dropped = []
    for name, value in arguments.items():
        argument = VLLM_ARGUMENTS.get(name)
        if argument is None or value is None:
            continue
        value = checked(name, value, argument.kind)
        if argument.allowed is not None:
            require_idle(name, value, argument.allowed, argument.reason)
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
