"""The settings of one request."""

from collections.abc import Mapping
from dataclasses import field, fields
from enum import StrEnum
from typing import Any, Literal

from forerun.config.fields import Changeable, checked, idle, setting, shown, thawed_dataclass
from forerun.config.structured import Constraint, StructuredOutputsParams, copied_schema, copied_structured_outputs
from forerun.errors import InputError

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
    """What each output of `AsyncLLM.generate` holds: all that was written, what is new, or only the end result."""

    CUMULATIVE = "cumulative"
    DELTA = "delta"
    FINAL_ONLY = "final_only"


def _output_kind(given: Any) -> RequestOutputKind:
    return RequestOutputKind(checked("output_kind", given, Literal["cumulative", "delta", "final_only"]))


@thawed_dataclass
class SamplingParams(Changeable):
    """How to sample, under vLLM's names. A request takes a copy, so a later change affects only later requests."""

    n: int = setting(1, "Number of independent samples for each prompt.", least=1, most=1024)
    temperature: float = setting(1.0, "0 is greedy; higher is more random.", least=0)
    top_p: float = setting(1.0, "Keep the likeliest tokens that together hold this much probability.", above=0, most=1)
    top_k: int = setting(0, "Keep this many of the likeliest tokens; 0 or -1 keeps all.", least=-1)
    min_p: float = setting(0.0, "Drop tokens less likely than this share of the likeliest.", least=0, most=1)
    seed: int | None = setting(None, "One seed gives one text.", least=-(2**63), most=2**64 - 1)
    max_tokens: int | None = setting(16, "Most tokens to write; None runs to the end of the context.", least=0)
    min_tokens: int = setting(0, "Fewest tokens to write before the text may stop.", least=0)
    stop: str | list[str] | None = setting(None, "Text that ends the answer and is left out of it.")
    stop_token_ids: list[int] | None = setting(None, "Tokens that end the answer.")
    include_stop_str_in_output: bool = setting(False, "Keep the stop string or stop token in the text.")
    skip_special_tokens: bool = setting(True, "Leave special tokens out of the text.")
    ignore_eos: bool = setting(False, "Go on past the end-of-sequence token.")
    presence_penalty: float = setting(0.0, "Subtracted from the logit of each token already written.", least=-2, most=2)
    frequency_penalty: float = setting(
        0.0, "Subtracted from a token's logit for each time it was written.", least=-2, most=2
    )
    repetition_penalty: float = setting(1.0, "Above 1, discourages tokens of the prompt and the answer.", above=0)
    logit_bias: dict[int, float] | None = setting(None, "Added to the logits of these token ids.")
    logprobs: int | None = setting(None, "Report each token's log-probability and this many alternatives.", least=0)
    prompt_logprobs: int | None = setting(None, "The same for the prompt's tokens.", least=0)
    json_schema: dict[str, Any] | None = setting(None, "Write only JSON that fits this schema.")
    structured_outputs: StructuredOutputsParams | None = field(
        default=None, metadata={"read": copied_structured_outputs}
    )
    thinking_token_budget: int | None = field(default=None, metadata={"least": -1})
    """Most tokens of a chat's thoughts. `LLM.chat` moves it into the turn's options, and an engine refuses it."""
    prediction: str | None = setting(None, "Text that the answer is expected to resemble. It changes speed only.")
    speculate: bool = setting(True, "Guess ahead. It changes speed only.")
    output_kind: RequestOutputKind = field(default=RequestOutputKind.CUMULATIVE, metadata={"read": _output_kind})

    best_of: int | None = idle(None, 1, reason="all n samples are returned")
    allowed_token_ids: None = idle(None, reason="logit_bias and structured_outputs are the nearest")
    bad_words: list[str] | None = idle(None, [], reason="logit_bias is the nearest")
    detokenize: bool = idle(True, False, reason="an output always has its text")
    extra_args: dict[str, Any] | None = idle(None, {}, reason="nothing would read them")
    logits_processors: list[Any] | None = idle(None, [], reason="logit_bias is the nearest")
    spaces_between_special_tokens: bool = idle(True, False, reason="no space is ever added")
    truncate_prompt_tokens: None = idle(None, reason="a prompt is never cut, so shorten it first")

    def _settle(self) -> None:
        if isinstance(self.logit_bias, Mapping):
            self._set("logit_bias", dict(map(_normal_bias, self.logit_bias.items())))
        if self.best_of == self.n:
            self._set("best_of", None)
        super()._settle()
        if self.thinking_token_budget == -1:
            self._set("thinking_token_budget", None)
        self._set("stop", [self.stop] if isinstance(self.stop, str) else self.stop or None)
        self._check_stop()
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise InputError("max_tokens must be at least 1, unless prompt_logprobs is set to score the prompt.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens ({self.min_tokens:,}) must not exceed max_tokens ({self.max_tokens:,}).")
        if self.json_schema is not None:
            self._set("json_schema", copied_schema(self.json_schema, "json_schema"))
            if self.structured_outputs is not None:
                raise InputError("json_schema and structured_outputs are both set. Give only one constraint.")
        if self.ignore_eos and self.constraint is not None:
            raise InputError("ignore_eos cannot be used with structured output: nothing may follow the finished text.")

    @property
    def constraint(self) -> Constraint | None:
        """What `json_schema` or `structured_outputs` holds the answer to."""
        if self.structured_outputs is not None:
            return self.structured_outputs.constraint
        return None if self.json_schema is None else Constraint("json", self.json_schema)

    def _check_stop(self) -> None:
        stops = self.stop or ()
        if len(stops) > MAX_STOP_STRINGS:
            raise InputError(f"stop has {len(stops):,} strings, but at most {MAX_STOP_STRINGS} are allowed.")
        if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
            raise InputError(f"A stop string must not be empty or longer than {MAX_STOP_LENGTH:,} characters.")


def checked_copy(params: Any) -> SamplingParams:
    """What a request keeps. Its caller may have changed `params` since they were checked, and may do so again."""
    if not isinstance(params, SamplingParams):
        raise InputError(f"Sampling settings must be a SamplingParams, not {shown(params)}.")
    # Never of a subclass, which `dataclasses.replace` may be unable to build and another process to import.
    return SamplingParams(**{each.name: getattr(params, each.name) for each in fields(SamplingParams)})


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
