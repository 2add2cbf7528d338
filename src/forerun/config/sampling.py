"""The settings of one request."""

import copy
from collections.abc import Mapping
from dataclasses import FrozenInstanceError, fields, replace
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator
from pydantic.dataclasses import dataclass
from pydantic_core import PydanticUseDefault

from forerun.config.structured import Constraint, StructuredOutputsParams, copied_schema, copied_structured_outputs
from forerun.config.validation import NO_FLAG, STRICT, Settings, checked, idle
from forerun.errors import InputError, shown

MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_BIAS = 100.0
GENERATION_CONFIG_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
"""The keys of `generation_config.json` that set a request's defaults, and their names in `SamplingParams`."""


class RequestOutputKind(StrEnum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = "cumulative"
    """All that every sample has written. A reader that is slower than the engine gets fewer outputs."""
    DELTA = "delta"
    """What is new since the last output, for only the samples that have news. Tell them apart by `index`."""
    FINAL_ONLY = "final_only"
    """The finished request, once."""


class _UnstatedTemperature(float):
    """Tells the default from a 1.0 that was asked for."""


def _output_kind(given: Any) -> RequestOutputKind:
    return RequestOutputKind(checked("output_kind", given, Literal["cumulative", "delta", "final_only"]))


@dataclass(kw_only=True, unsafe_hash=True, config=STRICT)
class SamplingParams(Settings):
    """How to sample, under vLLM's names. Fields can be assigned, and `clone()` makes an independent copy.

    A request checks and copies the settings when it is submitted, so a later change affects only later requests. Equal
    settings compare equal and, unless they hold a list or a dictionary, have one hash, so do not change an object while
    it is a dictionary's key.
    """

    n: Annotated[int, Field(ge=1, le=1024)] = 1
    """Number of independent samples for each prompt. They share the prompt's cached pages."""
    temperature: Annotated[float, Field(ge=0)] = _UnstatedTemperature(1.0)
    """0 is greedy; higher is more random. Unless one is given, a choice is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Keep the likeliest tokens that together hold this much probability."""
    top_k: Annotated[int, Field(ge=-1)] = 0
    """Keep this many of the likeliest tokens; 0 or -1 keeps all."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Drop tokens less likely than this share of the likeliest."""
    seed: Annotated[int | None, Field(ge=-(2**63), le=2**64 - 1)] = None
    """One seed gives one text."""
    max_tokens: Annotated[int | None, Field(ge=0)] = 16
    """Most tokens to write. An answer also ends when the context is full.

    None sets no limit. 0, with `prompt_logprobs`, only scores the prompt.
    """
    min_tokens: Annotated[int, Field(ge=0)] = 0
    """Until this many tokens are written, stop tokens are masked and stop strings are ignored."""
    stop: str | list[str] | None = None
    """Text that ends the answer and is left out of it. An empty one is ignored."""
    stop_token_ids: list[int] | None = None
    """Tokens that end the answer, besides the model's end-of-sequence tokens."""
    include_stop_str_in_output: bool = False
    """Keep the stop string or stop token in the text."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    ignore_eos: bool = False
    """Go on past end-of-sequence tokens. Not with structured output."""
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    """Subtracted from the logit of each token that the answer already has."""
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    """Subtracted from a token's logit for each time that the answer has it."""
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    """Above 1, discourages tokens of the prompt and the answer."""
    logit_bias: dict[int, float] | None = None
    """Added to the logits of these token ids. A bias is clamped to between -100 and 100."""
    logprobs: Annotated[int | None, Field(ge=0)] = None
    """Report each token's log-probability and this many alternatives, from the target's raw logits."""
    prompt_logprobs: Annotated[int | None, Field(ge=0)] = None
    """The same for the prompt's tokens. A prompt is scored once for all its samples, without reading the prefix cache.
    """
    json_schema: dict[str, Any] | None = None
    """Write only JSON that fits this schema."""
    structured_outputs: Annotated[
        StructuredOutputsParams | None, BeforeValidator(copied_structured_outputs), NO_FLAG
    ] = None
    """A constraint on the answer, in place of `json_schema`."""
    thinking_token_budget: Annotated[int | None, Field(ge=-1), NO_FLAG] = None
    """Most tokens of thoughts; -1 is no limit. Only `chat` takes it. If `chat` has the argument of that name too, the
    smaller holds.
    """
    prediction: str | None = None
    """Text that the answer is expected to resemble. It changes speed only."""
    speculate: bool = True
    """Guess ahead. It changes speed only."""
    output_kind: Annotated[RequestOutputKind, BeforeValidator(_output_kind), NO_FLAG] = RequestOutputKind.CUMULATIVE
    """What `AsyncLLM.generate` yields."""

    best_of: Annotated[int | None, idle(None, 1, reason="all n samples are returned")] = None
    allowed_token_ids: Annotated[None, idle(None, reason="logit_bias and structured_outputs are the nearest")] = None
    bad_words: Annotated[list[str] | None, idle(None, [], reason="logit_bias is the nearest")] = None
    detokenize: Annotated[bool, idle(True, False, reason="an output always has its text")] = True
    extra_args: Annotated[dict[str, Any] | None, idle(None, {}, reason="nothing would read them")] = None
    logits_processors: Annotated[list[Any] | None, idle(None, [], reason="logit_bias is the nearest")] = None
    spaces_between_special_tokens: Annotated[bool, idle(True, False, reason="no space is ever added")] = True
    truncate_prompt_tokens: Annotated[None, idle(None, reason="a prompt is never cut, so shorten it first")] = None

    @field_validator("temperature", mode="before")
    @classmethod
    def _keep_unstated(cls, temperature: Any) -> Any:
        if isinstance(temperature, _UnstatedTemperature):
            raise PydanticUseDefault
        return temperature

    @field_validator("stop")
    @classmethod
    def _stop_as_list(cls, stop: str | list[str] | None) -> list[str] | None:
        """An empty string stops nothing, and some clients send one for none."""
        stops = [each for each in ([stop] if isinstance(stop, str) else stop or ()) if each]
        if len(stops) > MAX_STOP_STRINGS:
            raise InputError(f"stop has {len(stops):,} strings, but at most {MAX_STOP_STRINGS} are allowed.")
        if any(len(each) > MAX_STOP_LENGTH for each in stops):
            raise InputError(f"A stop string must not be longer than {MAX_STOP_LENGTH:,} characters.")
        return stops or None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _biases_by_id(cls, biases: Any) -> Any:
        return dict(map(_normal_bias, biases.items())) if isinstance(biases, Mapping) else biases

    @field_validator("json_schema")
    @classmethod
    def _own_schema(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        return None if schema is None else copied_schema(schema, "json_schema")

    @field_validator("thinking_token_budget")
    @classmethod
    def _none_for_no_budget(cls, budget: int | None) -> int | None:
        return None if budget == -1 else budget

    @field_validator("best_of", mode="before")
    @classmethod
    def _none_for_best_of_n(cls, best_of: Any, info: ValidationInfo) -> Any:
        return None if best_of == info.data.get("n") else best_of

    def __post_init__(self) -> None:
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise InputError("max_tokens must be at least 1, unless prompt_logprobs is set to score the prompt.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens ({self.min_tokens:,}) must not exceed max_tokens ({self.max_tokens:,}).")
        if self.json_schema is not None and self.structured_outputs is not None:
            raise InputError("json_schema and structured_outputs are both set. Give only one constraint.")
        if self.ignore_eos and self.constraint is not None:
            raise InputError("ignore_eos cannot be used with structured output: nothing may follow the finished text.")

    @property
    def constraint(self) -> Constraint | None:
        """What `json_schema` or `structured_outputs` holds the answer to."""
        if self.structured_outputs is not None:
            return self.structured_outputs.constraint
        return None if self.json_schema is None else Constraint("json", self.json_schema)

    def clone(self) -> Self:
        """A checked copy that shares no setting with this one."""
        clone = copy.copy(self)
        vars(clone).update(vars(SamplingParams(**_settings_of(self))))
        return clone


class FrozenSamplingParams(SamplingParams):
    """What a request keeps."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"A request's {name} cannot change once it is submitted.")


def checked_copy(params: Any) -> FrozenSamplingParams:
    """Its caller may have changed `params` since they were checked, and may do so again."""
    if not isinstance(params, SamplingParams):
        raise InputError(f"Sampling settings must be a SamplingParams, not {shown(params)}.")
    kept = params if isinstance(params, FrozenSamplingParams) else FrozenSamplingParams(**_settings_of(params))
    is_choice = kept.constraint is not None and kept.constraint.kind == "choice"
    return replace(kept, temperature=0) if is_choice and isinstance(kept.temperature, _UnstatedTemperature) else kept


def _settings_of(params: SamplingParams) -> dict[str, Any]:
    """Without what a user's subclass adds."""
    return {each.name: getattr(params, each.name) for each in fields(SamplingParams)}


def defaults_in(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `SamplingParams` that a model's `generation_config.json` gives."""
    given = {ours: generation_config.get(key) for key, ours in GENERATION_CONFIG_FIELDS.items()}
    return {name: value for name, value in given.items() if value is not None}


def _normal_bias(entry: tuple[Any, Any]) -> tuple[Any, Any]:
    """JSON spells token ids as text, and vLLM clamps a bias. Anything else is left for the type check to refuse."""
    token, bias = entry
    if isinstance(token, str) and token.removeprefix("-").isdecimal() and len(token) < 20:
        token = int(token)
    if isinstance(bias, int | float) and abs(bias) > MAX_BIAS:
        bias = MAX_BIAS if bias > 0 else -MAX_BIAS
    return token, bias
