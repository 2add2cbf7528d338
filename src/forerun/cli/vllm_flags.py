"""Reads a `vllm serve` command line as one of ours."""

from collections.abc import Sequence

from forerun.cli.terminal import notice
from forerun.config.engine import DTYPE_ALIASES
from forerun.config.vllm import VLLM_ARGUMENTS
from forerun.errors import InputError


def _as_in_python(*names: str) -> dict[str, str]:
    """The flags of arguments that have no effect on `LLM` either, with the same reasons."""
    return {"--" + name.replace("_", "-"): VLLM_ARGUMENTS[name].reason for name in names}


_IDLE_SWITCHES = {
    **_as_in_python("disable_custom_all_reduce", "enable_chunked_prefill", "trust_remote_code"),
    "--async-scheduling": "there is one scheduler",
    "--disable-fastapi-docs": "there are no documentation pages",
    "--disable-frontend-multiprocessing": "the server is one process",
    "--disable-log-requests": "prompts are never logged",
    "--disable-log-stats": "statistics are only at /metrics",
    "--enable-auto-tool-choice": "tool calls are always on",
    "--enable-log-requests": "prompts are never logged",
    "--enable-prompt-tokens-details": "usage always has them",
    "--exclude-tools-when-tool-choice-none": "they always are",
    "--no-enable-log-requests": "prompts are never logged",
}
_IDLE_OPTIONS = {
    **_as_in_python("block_size", "guided_decoding_backend", "max_seq_len_to_capture", "swap_space"),
    "--chat-template-content-format": "templates get content as a string",
    "--compilation-config": "torch.compile is not used",
    "--max-log-len": "prompts are never logged",
    "--uvicorn-log-level": "there is one log level",
}
_ONLY_VALUES = {
    "--cpu-offload-gb": ("0",),
    "--data-parallel-size": ("1",),
    "--kv-cache-dtype": ("auto",),
    "--pipeline-parallel-size": ("1",),
    "--tokenizer-mode": ("auto",),
}
_SHORT = {
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
}
_LISTS = ("--api-key", "--served-model-name")


def translate(arguments: Sequence[str]) -> list[str]:
    """Respell what vLLM spells otherwise, and drop with a notice the flags that change nothing here."""
    rest = [part for argument in arguments for part in _split(argument)]
    ours: list[str] = []
    model_is_first = bool(rest) and not rest[0].startswith("-")
    while rest:
        flag = rest.pop(0)
        if flag in _IDLE_SWITCHES:
            notice(f"{flag} has no effect here: {_IDLE_SWITCHES[flag]}.")
        elif flag in _IDLE_OPTIONS:
            _value(flag, rest)
            notice(f"{flag} has no effect here: {_IDLE_OPTIONS[flag]}.")
        elif flag in _ONLY_VALUES:
            if (value := _value(flag, rest)) not in _ONLY_VALUES[flag]:
                raise InputError(f"{flag} can only be {' or '.join(_ONLY_VALUES[flag])} here, not {value}.")
            notice(f"{flag} {value} has no effect here: it is what Forerun always does.")
        elif flag == "--model":
            ours.append(_value(flag, rest))
            model_is_first = True
        elif flag == "--dtype":
            value = _value(flag, rest)
            ours += [flag, DTYPE_ALIASES.get(value, value)]
        elif flag in _LISTS:
            ours += [flag, _value(flag, rest)]
            while model_is_first and rest and not rest[0].startswith("-"):
                ours += [flag, rest.pop(0)]
        else:
            ours.append(flag)
    return ours


def _split(argument: str) -> list[str]:
    """`--max_model_len=8` as `--max-model-len` and `8`."""
    name, equals, value = argument.partition("=")
    name = _SHORT.get(name, name)
    if not name.startswith("--"):
        return [argument]
    name = name.replace("_", "-")
    if name in (*_IDLE_OPTIONS, *_ONLY_VALUES, *_LISTS, "--model", "--dtype"):
        return [name, value] if equals else [name]
    return [name + equals + value]


def _value(flag: str, rest: list[str]) -> str:
    if not rest:
        raise InputError(f"{flag} needs a value.")
    return rest.pop(0)
