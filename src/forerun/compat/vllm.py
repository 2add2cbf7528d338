"""The arguments and flags of vLLM that are not Forerun's own, so that its scripts and command lines run unchanged."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

from forerun.config import EngineConfig
from forerun.config.validation import checked, refuse_unknown, require_idle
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
    only_in: Literal["python", "serve"] | None = None
    """Any other is both an argument of `LLM` and a flag of `forerun serve`, and means the same in both."""


_ONLY_TENSORS = VllmArgument(int, "a model is split by tensor_parallel_size alone", allowed=(1,))
_ONE_ADAPTER = "an adapter is loaded as the model, one for each engine"
_NO_LOGS = VllmArgument(bool, "neither prompts nor periodic statistics are logged")

_TABLE: dict[str, VllmArgument] = {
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
    "enable_lora": VllmArgument(bool, _ONE_ADAPTER, allowed=(False,), only_in="python"),
    "skip_tokenizer_init": VllmArgument(bool, "the tokenizer is always loaded", allowed=(False,)),
    "reasoning_parser": VllmArgument(str, "chat tells the format of thoughts from the template", only_in="python"),
    "runner": VllmArgument(str, "LLM only generates text", allowed=("auto", "generate"), only_in="python"),
    "speculative_disable_by_batch_size": VllmArgument(int, "the controller backs off by itself"),
    "guided_decoding_backend": VllmArgument(str, "structured output always uses llguidance"),
    "tokenizer_mode": VllmArgument(str, "the model's fast tokenizer is used", allowed=("auto", "hf")),
    "task": VllmArgument(str, "LLM only generates text", allowed=("auto", "generate"), only_in="python"),
    "chat_template_content_format": VllmArgument(str, "templates get content as a string", only_in="serve"),
    "disable_fastapi_docs": VllmArgument(bool, "there are no documentation pages", only_in="serve"),
    "disable_frontend_multiprocessing": VllmArgument(bool, "the server is one process", only_in="serve"),
    "enable_auto_tool_choice": VllmArgument(bool, "tool calls are always on", only_in="serve"),
    "enable_prompt_tokens_details": VllmArgument(bool, "usage always has them", only_in="serve"),
    "exclude_tools_when_tool_choice_none": VllmArgument(bool, "they always are", only_in="serve"),
    "max_log_len": VllmArgument(int, "prompts are never logged", only_in="serve"),
    "uvicorn_log_level": VllmArgument(str, "there is one log level", only_in="serve"),
}

VLLM_ARGUMENTS = {name: each for name, each in _TABLE.items() if each.only_in != "serve"}
VLLM_FLAGS = {"--" + name.replace("_", "-"): each for name, each in _TABLE.items() if each.only_in != "python"}
_FROM_FILES = "a model's files tell whether it writes, embeds or reranks"
VLLM_FLAGS["--runner"] = VllmArgument(str, _FROM_FILES, allowed=("auto", "generate", "pooling"))
VLLM_FLAGS["--task"] = VllmArgument(str, _FROM_FILES, allowed=("auto", "generate", "embed", "score"))
_MERGED = "each adapter of --lora-modules is merged into a model of its own"
VLLM_FLAGS["--enable-lora"] = VllmArgument(bool, _MERGED)
VLLM_FLAGS |= {f"--max-{name}": VllmArgument(int, _MERGED) for name in ("loras", "cpu-loras", "lora-rank")}
SHORT_FLAGS = {
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
}
LIST_FLAGS = ("--api-key", "--lora-modules", "--served-model-name")  # vLLM takes several words after each


def require_plain_request(*, lora_request: Any = None, priority: Any = None, content_format: Any = None) -> None:
    """vLLM's arguments of `generate` and `chat` are taken with the values at which they change nothing."""
    require_idle("lora_request", lora_request, (None,), _ONE_ADAPTER)
    for each in priority if isinstance(priority, list | tuple) else [priority]:
        require_idle("priority", each, (0,), "requests run in the order in which they come")
    require_idle("chat_template_content_format", content_format, ("auto", "string"), "templates get content as text")


def engine_config(**arguments: Any) -> EngineConfig:
    """From the arguments of `LLM`. Those of vLLM are mapped, or dropped with one notice. None stands for not given."""
    refuse_unknown(arguments, [*EngineConfig.__dataclass_fields__, *VLLM_ARGUMENTS], "argument of LLM")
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
    return EngineConfig(**ours)
