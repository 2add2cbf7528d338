"""The settings of an engine: the arguments of `LLM`."""

from dataclasses import field, fields, replace
from datetime import date
from functools import cached_property
from types import NoneType
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator
from pydantic.dataclasses import dataclass
from pydantic_core import PydanticUseDefault

from forerun.config.counts import DeviceDefault, read_count
from forerun.config.speculation import FLAT_NAMES, HAS_COMPILED_TREES, SELF, SpeculationConfig, merge_speculation
from forerun.config.validation import STRICT, Settings
from forerun.errors import InputError

DTYPE_ALIASES = {"half": "float16", "float": "float32"}
MOST_THREADS = 1024

_Stored = TypeVar("_Stored", bound=str)

_LEARNING_GB = 2
_MEMORY_SHARE = 0.9
_PREFIX_CACHE_GB = 20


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


@dataclass(frozen=True, kw_only=True, config=STRICT)
class EngineConfig(Settings):
    """What to load and how to run it, under vLLM's names. Where None has no meaning of its own, it is the default."""

    model: str
    """A Hugging Face model id, a folder, a GGUF file, or ollama:NAME:TAG."""
    revision: str | None = None
    """Branch, tag or commit of a hub model."""
    lora_path: str | None = None  # An adapter to merge into `model`. Its flag is the server's --lora-modules.
    tokenizer: str | None = None
    """The hub id or folder of a tokenizer and chat template, in place of the model's own. It must give tokens the same
    ids.
    """
    tokenizer_revision: str | None = None
    """Branch, tag or commit of the tokenizer."""
    hf_overrides: dict[str, Any] | None = None
    """Values that replace those of the model's config.json. Those under text_config are replaced one by one."""
    hf_token: Annotated[str | bool | None, BeforeValidator(_read_token)] = field(default=None, repr=False)
    """The token for the hub; by default HF_TOKEN or the stored login. It is left out of logs and reports.

    False sends none.
    """
    download_dir: str | None = None
    """Where hub models are kept, drafters too; by default Hugging Face's cache."""
    chat_template: str | None = None
    """A Jinja template, or its file, in place of the model's own."""
    chat_template_date: Annotated[str | None, BeforeValidator(_read_date)] = None
    """The date that a chat template writes as today's, such as 2026-01-31."""
    allow_control_tokens: bool = False
    """In chat, read a message that spells a control token as that token. Only for text that you trust."""
    dtype: Literal["auto", "float16", "bfloat16", "float32"] = "auto"
    """How weights and KV cache are stored; auto is as in the checkpoint.

    It also takes "half", "float" and a `torch.dtype`.
    """
    quantization: Literal["int8", "int4"] | None = None
    """Quantize the target as it loads. Matrices that already have no more bits stay as they are."""
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    """int8 nearly halves the KV cache, a draft model's too, and speeds up long texts. Not on the CUDA back end."""
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """dummy makes random weights, to time a shape. The model may then be llama-3-8b or llama-3-70b."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the models run; auto takes a GPU if there is one that the kernels can run on."""
    backend: Literal["auto", "cpu", "cuda", "reference"] = "auto"
    """The kernels: cpu is the C++ core, cuda is Triton, and reference is plain PyTorch on either device."""
    threads: Annotated[int | None, Field(ge=1, le=MOST_THREADS)] = None
    """CPU threads, which a machine's ranks and asynchronous drafter divide. By default FORERUN_NUM_THREADS, or else
    chosen at start.
    """
    enforce_eager: bool = False
    """On a GPU, capture no CUDA graphs: a quicker start and slower steps, with the same text."""
    tensor_parallel_size: Annotated[int, Field(ge=1)] = 1
    """Split the target among this many ranks, each a GPU or a group of cores. It must divide the attention heads; a
    refusal lists the sizes that work.
    """
    distributed_executor_backend: Literal["mp", "ray"] | None = None
    """Where those ranks run: mp, the default, on this machine; ray on a Ray cluster."""
    max_model_len: Annotated[int | None, Field(ge=2), BeforeValidator(_read_length)] = None
    """Longest prompt and answer together, such as 4096, 32k (32,000) or 32K (32,768). By default, or with -1 or auto,
    the model's context, or as much of it as the KV cache holds.
    """
    gpu_memory_utilization: Annotated[float | None, Field(gt=0, le=1)] = None
    """Share of the GPU's memory, or of RAM, for weights and KV cache; by default 0.9 on a GPU. On a CPU the default
    cache holds one full context, or as many bytes as the weights if that is more.
    """
    num_gpu_blocks_override: Annotated[int | None, Field(ge=1)] = None
    """Size of the KV cache, in pages of 16 tokens."""
    enable_prefix_caching: bool = True
    """Reuse the whole pages of a prefix that an earlier request shared."""
    prefix_cache_dir: str | None = None
    """Keep the prefix cache in this folder too, so that it outlasts a restart. It reveals users' text."""
    prefix_cache_gb: Annotated[float | None, Field(gt=0, le=1e6)] = None
    """Most gigabytes in that folder, for all the models that use it; by default 20."""
    max_num_seqs: Annotated[int, Field(ge=1)] = DeviceDefault(64)
    """Most samples that run at once. By default 64 on a CPU or the reference back end, 1024 on a GPU of 70 GiB or more
    other than an A100, and 256 on any other GPU.
    """
    max_num_batched_tokens: Annotated[int, Field(ge=1), BeforeValidator(read_count)] = DeviceDefault(256)
    """Most tokens in one step, guesses aside; longer prompts go in chunks. By default 256 on a CPU or the reference
    back end, 8192 on a GPU of 70 GiB or more other than an A100, and 2048 on any other GPU.
    """
    max_logprobs: Annotated[int, Field(ge=0)] = 20
    """Most alternatives that a request may ask for at each token."""
    seed: int | None = None
    """Seeds the generator from which a request without a seed gets one."""
    speculative_model: str | None = "auto"
    """What guesses: auto to choose, none for plain decoding, [ngram] for lookup alone, [self] for the model's own head,
    or the id or folder of a draft model, a published drafter or a head.

    None means plain decoding too.
    """
    num_speculative_tokens: Annotated[int | None, Field(ge=1)] = None
    """A ceiling on how far ahead to guess."""
    speculative_model_quantization: Literal["auto", "none", "int8", "int4"] = "auto"
    """Quantize the draft model, published drafter or head as it loads. auto is int8, or five bits for a draft model on
    a CPU.
    """
    speculative_max_model_len: Annotated[int | None, Field(ge=1)] = None
    """A request whose text is this long goes on without the draft model, published drafter or head."""
    speculative_draft_tensor_parallel_size: Annotated[int, Field(ge=1)] = 1
    """Ranks that the draft model is split among: 1, or all."""
    speculative_async: bool = False
    """Draft on a GPU or cores set apart, while the target verifies."""
    speculative_config: dict[str, Any] | None = None
    """Finer settings of speculation, as keys and values."""
    learn: bool | None = None
    """Improve the head of [self] while idle; by default only serve and chat do. Asking for it makes the speculative
    model auto mean [self].
    """
    learn_from_requests: bool | None = None
    """Learn from all users' text, or from none. By default it learns from requests without a cache_salt; among several
    API keys, only if --learn or --learn-dir is given.
    """
    learn_dir: str | None = None
    """Keep what is learnt from users' text in this folder, not only in memory. It must be new, empty, or filled by this
    setting before.
    """
    learn_memory_gb: Annotated[float | None, Field(gt=0, le=1e6)] = None
    """Most gigabytes of memory for learning, out of the share for weights and KV cache; by default 2."""

    @field_validator("*", mode="before")
    @classmethod
    def _default_for_none(cls, value: Any, info: ValidationInfo) -> Any:
        """As in vLLM, None stands for the default where it has no meaning of its own."""
        declared = cls.__pydantic_fields__[info.field_name]  # type: ignore[attr-defined]
        is_unset = value is None and not declared.is_required() and NoneType not in get_args(declared.annotation)
        if is_unset or isinstance(value, DeviceDefault):
            raise PydanticUseDefault
        return value

    @field_validator("dtype", mode="before")
    @classmethod
    def _dtype_by_name(cls, dtype: Any) -> str | None:
        name = str(dtype).removeprefix("torch.")
        return None if dtype is None else DTYPE_ALIASES.get(name, name)

    def __post_init__(self) -> None:
        if not self.model.strip():
            raise InputError("model is empty. Give a Hugging Face id or a folder.")
        if self.speculation.draft_tensor_parallel_size not in (1, self.tensor_parallel_size):
            raise InputError(
                f"speculative_draft_tensor_parallel_size is {self.speculation.draft_tensor_parallel_size}, but "
                f"tensor_parallel_size is {self.tensor_parallel_size}. The draft model runs on one rank or on all."
            )
        if self.distributed_executor_backend == "ray" and self.tensor_parallel_size == 1:
            raise InputError("distributed_executor_backend is 'ray', but there is one rank. Set tensor_parallel_size.")
        if self.distributed_executor_backend == "ray" and self.lora_path is not None:
            raise InputError("--lora-modules does not work on a Ray cluster. List the adapter itself as a model.")
        self._check_prefix_cache()
        self._check_learning()

    def _check_prefix_cache(self) -> None:
        if self.prefix_cache_dir is None:
            if self.prefix_cache_gb is not None:
                raise InputError("prefix_cache_gb limits a folder, and there is none. Name one in prefix_cache_dir.")
        elif not self.prefix_cache_dir.strip():
            raise InputError("prefix_cache_dir is empty. Name a folder, or leave it out.")
        elif not self.enable_prefix_caching:
            raise InputError("prefix_cache_dir is set, but enable_prefix_caching is false. Drop one of the two.")
        elif not self.in_process:
            other = "speculative_async" if self.speculation.asynchronous else "tensor_parallel_size"
            raise InputError(f"prefix_cache_dir needs the whole cache in one process. Drop that or {other}.")

    @property
    def prefix_cache_bytes(self) -> int:
        """The most that `prefix_cache_dir` may hold."""
        return int((self.prefix_cache_gb or _PREFIX_CACHE_GB) * 1e9)

    def _check_learning(self) -> None:
        if self.learn_dir is not None and not self.learn_dir.strip():
            raise InputError("learn_dir is empty. Name a folder, or leave it out.")
        if self.learn is False and self._learning_setting:
            raise InputError(f"{self._learning_setting} is set, but learn is false. Drop one of the two settings.")
        if self.learn_dir and self.learn_from_requests is False:
            raise InputError("learn_dir keeps what requests teach, but learn_from_requests is false. Drop one of them.")
        asked = f"{self._learning_setting or 'learn'} is set, but"
        if self.learns and self.speculation.model != SELF:
            raise InputError(f"{asked} only the head of the speculative model {SELF} learns. Drop one of the settings.")
        if self.learns and not self.in_process:
            raise InputError(f"{asked} learning uses one device. Drop that or tensor_parallel_size.")

    @property
    def _learning_setting(self) -> str | None:
        return next(
            (key for key in ("learn_dir", "learn_memory_gb", "learn_from_requests") if getattr(self, key)), None
        )

    @property
    def learns(self) -> bool:
        """Whether the engine learns while it serves. Any setting of learning asks for it."""
        return bool(self._learning_setting) if self.learn is None else self.learn

    @property
    def learning_bytes(self) -> int:
        """Most memory for learning."""
        return int((self.learn_memory_gb or _LEARNING_GB) * 1e9)

    def learning_by_default(self, shared: bool = False) -> Self:
        """For the commands that stay up and are often idle.

        On a `shared` server one head would learn from the text of strangers, so the operator must ask for that.
        """
        if self.speculation.model != SELF or not self.in_process or self.learn is not None:
            return self
        if shared and self.learn_from_requests is None and self.learn_dir is None:
            return replace(self, learn=True, learn_from_requests=False)
        return replace(self, learn=True)

    def with_defaults(self, **defaults: Any) -> Self:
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
    def memory_share(self) -> float:
        """The most of a device's memory that weights and cache may take."""
        return self.gpu_memory_utilization or _MEMORY_SHARE

    @property
    def in_process(self) -> bool:
        """Whether every model runs in the engine's own process."""
        return self.tensor_parallel_size == 1 and not self.speculation.asynchronous

    @cached_property
    def speculation(self) -> SpeculationConfig:
        """The flat speculative arguments and `speculative_config`, as one."""
        flat = {key: getattr(self, name) for key, name in FLAT_NAMES.items()}
        merged = merge_speculation(flat, self.speculative_config or {})
        if self.learns and merged.model == "auto" and merged.method is None:
            merged = replace(merged, model=SELF)
        if self.load_format != "dummy" or merged.model is None:
            return merged if HAS_COMPILED_TREES else merged.without_controller()
        if merged != SpeculationConfig():
            raise InputError(
                "load_format 'dummy' does not speculate, since an acceptance rate on random weights means nothing. "
                "Leave out the speculative settings; `forerun doctor --time` gives the cost of a tree."
            )
        return SpeculationConfig(model=None)
