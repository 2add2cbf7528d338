"""The settings of an engine: the arguments of `LLM`."""

from dataclasses import dataclass, fields, replace
from datetime import date
from functools import cached_property
from types import NoneType
from typing import Any, Literal, Self, TypeVar, get_args

from forerun.config.fields import DeviceDefault, Settings, read_count, refuse_unknown, setting
from forerun.config.speculation import SELF, SpeculationConfig, merge_speculation
from forerun.config.vllm import VLLM_ARGUMENTS, translate_vllm_arguments
from forerun.errors import InputError

DTYPE_ALIASES = {"half": "float16", "float": "float32"}

_Stored = TypeVar("_Stored", bound=str)

_LARGE_CARD_BYTES = 70 << 30


def _read_length(given: Any) -> Any:
    """vLLM's -1 and "auto" ask for the longest that fits, as None does."""
    length = read_count(given)
    return None if isinstance(length, int | str) and length in (-1, "auto") else length


def _read_token(given: Any) -> Any:
    """Checked here, since the usual refusals would quote it."""
    if given is None or isinstance(given, bool):
        return given
    if not isinstance(given, str) or not all("!" <= character <= "~" for character in given.strip()):
        raise InputError("hf_token must be a Hugging Face token, which is one word of ASCII. Copy it again.")
    return given.strip() or None


def _read_date(given: Any) -> Any:
    try:
        return None if given is None else date.fromisoformat(str(given)).isoformat()
    except ValueError:
        raise InputError(f"chat_template_date must be a date such as 2026-01-31, not {str(given)[:40]!r}.") from None


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Settings):
    """What to load and how to run it, under vLLM's names."""

    model: str
    revision: str | None = setting(None, "Branch, tag or commit of a hub model.")
    tokenizer: str | None = setting(None, "The hub id or folder of a tokenizer, in place of the model's own.")
    tokenizer_revision: str | None = setting(None, "Branch, tag or commit of the tokenizer.")
    hf_overrides: dict[str, Any] | None = setting(None, "Values that replace those of the model's config.json.")
    hf_token: str | bool | None = setting(
        None, "The token for the hub; by default HF_TOKEN or the stored login.", read=_read_token, secret=True
    )
    download_dir: str | None = setting(None, "Where hub models are kept; by default Hugging Face's cache.")
    chat_template: str | None = setting(None, "A Jinja template, or its file, in place of the model's own.")
    chat_template_date: str | None = setting(
        None, "The date that a chat template writes as today's, such as 2026-01-31.", read=_read_date
    )
    allow_control_tokens: bool = setting(
        False, "In chat, read a message that spells a control token as that token. Only for text that you trust."
    )
    dtype: Literal["auto", "float16", "bfloat16", "float32"] = setting("auto", "How weights and cache are stored.")
    quantization: Literal["int8", "int4"] | None = setting(None, "Quantize the target as it loads.")
    kv_cache_dtype: Literal["auto", "int8"] = setting(
        "auto", "int8 halves the cache of keys and values, and speeds up long texts. Not on the CUDA back end."
    )
    load_format: Literal["auto", "safetensors", "dummy"] = setting(
        "auto", "dummy makes random weights, to time a shape. The model may then be llama-3-8b or llama-3-70b."
    )
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "Where the models run; auto takes a GPU if there is one.")
    backend: Literal["auto", "cpu", "cuda", "reference"] = setting(
        "auto", "The kernels: the C++ core, Triton, or plain PyTorch."
    )
    enforce_eager: bool = setting(False, "On a GPU, capture no CUDA graphs: a quicker start and slower steps.")
    tensor_parallel_size: int = setting(1, "Split the target among this many GPUs, or groups of cores.", least=1)
    distributed_executor_backend: Literal["mp", "ray"] | None = setting(
        None, "Where those ranks run: mp, the default, on this machine; ray on a Ray cluster."
    )
    max_model_len: int | None = setting(
        None,
        "Longest prompt and answer together, such as 4096 or 32k; by default, or with -1, all that fits.",
        least=2,
        read=_read_length,
    )
    gpu_memory_utilization: float = setting(
        0.9, "Share of memory (on a CPU, of RAM) for weights and cache.", above=0, most=1
    )
    num_gpu_blocks_override: int | None = setting(None, "Size of the cache, in pages of 16 tokens.", least=1)
    enable_prefix_caching: bool = setting(True, "Reuse the work on a prefix that an earlier request shared.")
    max_num_seqs: int = setting(
        DeviceDefault(64), "Most requests that run at once; by default 64 on a CPU, and 256 or 1024 on a GPU.", least=1
    )
    max_num_batched_tokens: int = setting(
        DeviceDefault(256),
        "Most tokens in one step; longer prompts go in chunks. By default 256 on a CPU, and 2048 or 8192 on a GPU.",
        least=1,
        read=read_count,
    )
    max_logprobs: int = setting(20, "Most alternatives that a request may ask for at each token.", least=0)
    seed: int | None = setting(None, "Seeds the seeds that requests without one draw.")
    speculative_model: str | None = setting(
        "auto", "auto, none, [ngram], [self], a draft model, a published drafter or a head."
    )
    num_speculative_tokens: int | None = setting(None, "A ceiling on how far ahead to guess.", least=1)
    speculative_model_quantization: Literal["auto", "none", "int8", "int4"] = setting(
        "auto", "Quantize the draft model as it loads."
    )
    speculative_max_model_len: int | None = setting(None, "The draft model rests once a text is this long.", least=1)
    speculative_draft_tensor_parallel_size: int = setting(
        1, "Ranks that the draft model is split among: 1, or all.", least=1
    )
    speculative_async: bool = setting(False, "Draft on a GPU or cores set apart, while the target verifies.")
    speculative_config: dict[str, Any] | None = setting(None, "Finer settings of speculation, as a JSON object.")
    learn: bool | None = setting(None, "Improve the head of [self] while idle. By default only serve and chat do.")
    learn_dir: str | None = setting(None, "Keep what is learnt from users' text in this folder, not only in memory.")
    learn_memory_gb: float = setting(2.0, "Most memory for learning.", above=0, most=1e6)

    @classmethod
    def from_arguments(cls, **arguments: Any) -> Self:
        """From `LLM`'s arguments: these fields, and those of vLLM's in `VLLM_ARGUMENTS`.

        As in vLLM, None stands for the default where it has no meaning of its own.
        """
        refuse_unknown(arguments, [*cls.__dataclass_fields__, *VLLM_ARGUMENTS], "argument of LLM")
        never_none = {each.name for each in fields(cls) if NoneType not in get_args(each.type)} - {"model"}
        given = {name: value for name, value in arguments.items() if value is not None or name not in never_none}
        return cls(**translate_vllm_arguments(given))

    def __post_init__(self) -> None:
        dtype = str(self.dtype).removeprefix("torch.")
        self._set("dtype", DTYPE_ALIASES.get(dtype, dtype))
        if self.kv_cache_dtype is None:
            self._set("kv_cache_dtype", "auto")
        if self.speculative_model_quantization is None:
            self._set("speculative_model_quantization", "auto")
        if self.speculative_draft_tensor_parallel_size is None:
            self._set("speculative_draft_tensor_parallel_size", 1)
        super().__post_init__()
        if not self.model.strip():
            raise InputError("model is empty. Give a Hugging Face id or a folder.")
        if self.speculation.draft_tensor_parallel_size not in (1, self.tensor_parallel_size):
            raise InputError(
                f"speculative_draft_tensor_parallel_size is {self.speculation.draft_tensor_parallel_size}, but "
                f"tensor_parallel_size is {self.tensor_parallel_size}. The draft model runs on one rank or on all."
            )
        if self.distributed_executor_backend == "ray" and self.tensor_parallel_size == 1:
            raise InputError("distributed_executor_backend is 'ray', but there is one rank. Set tensor_parallel_size.")
        self._check_learning()

    def _check_learning(self) -> None:
        if self.learn_dir is not None and not self.learn_dir.strip():
            raise InputError("learn_dir is empty. Name a folder, or leave it out.")
        if self.learn is False and self._learning_setting:
            raise InputError(f"{self._learning_setting} is set, but learn is false. Drop one of the two settings.")
        asked = f"{self._learning_setting or 'learn'} is set, but"
        if self.learns and self.speculation.model != SELF:
            raise InputError(f"{asked} only the head of the speculative model {SELF} learns. Drop one of the settings.")
        if self.learns and not self.in_process:
            raise InputError(f"{asked} learning uses one device. Drop that or tensor_parallel_size.")

    @property
    def _learning_setting(self) -> str | None:
        return next(
            (key for key in ("learn_dir", "learn_memory_gb") if getattr(self, key) != getattr(EngineConfig, key)), None
        )

    @property
    def learns(self) -> bool:
        """Whether the engine learns while it serves. Any setting of learning asks for it."""
        return bool(self._learning_setting) if self.learn is None else self.learn

    def learning_by_default(self) -> Self:
        """For the commands that stay up and are often idle."""
        able = self.speculation.model == SELF and self.in_process
        return replace(self, learn=True) if able and self.learn is None else self

    def for_card(self, name: str, memory: float) -> Self:
        """With the sizes of vLLM's server, whose authors found that long steps slow an A100 down."""
        if memory >= _LARGE_CARD_BYTES and "a100" not in name.lower():
            return self._with_defaults(max_num_seqs=1024, max_num_batched_tokens=8192)
        return self._with_defaults(max_num_seqs=256, max_num_batched_tokens=2048)

    def _with_defaults(self, **defaults: Any) -> Self:
        """With a device's values for those of these settings that were not given."""
        left = {name: value for name, value in defaults.items() if isinstance(getattr(self, name), DeviceDefault)}
        return replace(self, **left)

    def without_secrets(self) -> dict[str, Any]:
        """The settings, for a log or a report."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def dtype_for(self, stored: _Stored) -> _Stored | Literal["float16", "bfloat16", "float32"]:
        """The dtype in which to run a model whose checkpoint has the dtype `stored`."""
        return stored if self.dtype == "auto" else self.dtype

    def cache_dtype_for(self, dtype: _Stored) -> _Stored | Literal["int8"]:
        """How a model that runs in `dtype` keeps its keys and values."""
        return dtype if self.kv_cache_dtype == "auto" else self.kv_cache_dtype

    def context_for(self, native: int) -> int:
        """The longest text for a model whose own context is `native`. A `max_model_len` beyond that is refused."""
        if (self.max_model_len or 0) > native:
            raise InputError(
                f"max_model_len is {self.max_model_len:,}, but the model's context holds {native:,}. "
                "Lower it, or leave it out."
            )
        return self.max_model_len or native

    @property
    def in_process(self) -> bool:
        """Whether every model runs in the engine's own process."""
        return self.tensor_parallel_size == 1 and not self.speculation.asynchronous

    @cached_property
    def speculation(self) -> SpeculationConfig:
        """The flat speculative arguments and `speculative_config`, as one."""
        flat = {
            "model": self.speculative_model,
            "num_speculative_tokens": self.num_speculative_tokens,
            "quantization": self.speculative_model_quantization,
            "max_model_len": self.speculative_max_model_len,
            "draft_tensor_parallel_size": self.speculative_draft_tensor_parallel_size,
            "asynchronous": self.speculative_async,
        }
        merged = merge_speculation(flat, self.speculative_config or {})
        if self.learns and merged.model == "auto" and merged.method is None:
            merged = replace(merged, model=SELF)
        if self.load_format != "dummy" or merged.model is None:
            return merged
        if merged != SpeculationConfig():
            raise InputError(
                "load_format 'dummy' does not speculate, since an acceptance rate on random weights means nothing. "
                "Leave out the speculative settings; `forerun doctor --time` gives the cost of a tree."
            )
        return SpeculationConfig(model=None)
