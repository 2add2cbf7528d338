"""The settings of speculation."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from itertools import accumulate
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, Strict
from pydantic.dataclasses import dataclass

from forerun.config.counts import read_count
from forerun.config.validation import STRICT, Settings, checked, refuse_unknown
from forerun.errors import InputError, shown

MAX_GUESSES = 62
"""Most nodes below a tree's root, so that a node's ancestors fit one 64-bit mask."""

SELF = "[self]"
LOOKUP = "[ngram]"
HAS_COMPILED_TREES = find_spec("forerun.speculation._trees") is not None
"""False in an install without a C++ compiler. The controller and the quick n-gram search need that module."""
_FALLBACK_CHAIN = 4  # guesses; at the usual acceptance of 0.7 a fifth would be reached in one step of six
DRAFT_MODEL_SETTINGS = ("speculative_async", "speculative_draft_tensor_parallel_size")
FLAT_NAMES = {
    "model": "speculative_model",
    "num_speculative_tokens": "num_speculative_tokens",
    "quantization": "speculative_model_quantization",
    "max_model_len": "speculative_max_model_len",
    "draft_tensor_parallel_size": "speculative_draft_tensor_parallel_size",
    "asynchronous": "speculative_async",
}
"""The keys of `speculative_config` that are arguments of `LLM` too, with their names there."""
_MODEL_ALIASES = {"none": None, "None": None, "ngram": LOOKUP, "self": SELF}
_PUBLISHED = Literal["mtp", "eagle3", "dflash", "dspark"]
_METHOD_ALIASES = {"eagle": "eagle3"} | {
    f"{name}_mtp": "mtp" for name in ("gemma4", "qwen3_5", "qwen3_next", "qwen4_exp")
}
_DRAFT_MODEL_KEYS = ("quantization", "revision", "max_model_len", "draft_tensor_parallel_size", "asynchronous")
_LOOKUP_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
_Guesses = Annotated[int, Field(ge=1, le=MAX_GUESSES)]


@dataclass(frozen=True, kw_only=True, config=STRICT)
class SpeculationConfig(Settings):
    """The keys of `speculative_config`, merged with `LLM`'s own speculative arguments.

    A key that contradicts one of those arguments is an error, and so is a setting of something that is turned off.
    """

    model: str | None = "auto"
    """As `speculative_model`."""
    method: _PUBLISHED | None = None
    """The kind of published drafter that `model` must be. With "auto" as the model, "mtp" is the target's own module.
    The dictionary also takes vLLM's "ngram" and "draft_model".
    """
    num_speculative_tokens: Annotated[int | None, Field(ge=1)] = None
    """A ceiling on a tree's depth, as the argument of that name is."""
    quantization: Literal["auto", "none", "int8", "int4"] = "auto"
    """As `speculative_model_quantization`."""
    revision: str | None = None
    """Branch, tag or commit of the drafter."""
    max_model_len: Annotated[int | None, Field(ge=1), BeforeValidator(read_count)] = None
    """As `speculative_max_model_len`."""
    draft_tensor_parallel_size: Annotated[int, Field(ge=1)] = 1
    """As `speculative_draft_tensor_parallel_size`."""
    asynchronous: bool = False
    """As `speculative_async`."""
    lookup: bool = True
    """Whether lookup's guesses join the draft model's."""
    prompt_lookup_min: _Guesses = 1
    """The shortest match that lookup searches for, in tokens."""
    prompt_lookup_max: _Guesses = 4
    """The longest match that lookup searches for, in tokens."""
    shape: Annotated[tuple[int, ...], Strict(False)] | None = None
    """A fixed tree in place of the controller's: the children of each node by depth, such as `[2, 2, 1]`. The
    dictionary also takes "chain", with `num_speculative_tokens` as its length.
    """
    max_children: _Guesses = 4
    """Most guesses that one drafter makes at one node."""
    verification: Literal["match", "rejection"] = "match"
    """"match" writes plain decoding's text. "rejection" is the classic rule, which keeps only its distribution."""
    exit_layer: Annotated[int | None, Field(ge=0)] = None
    """How many of the target's first layers run on each node for a head. By default, as the head was trained."""

    def __post_init__(self) -> None:
        if self.model is not None and not self.model.strip():
            raise InputError('speculative_model is empty. Give "auto", "none", "[ngram]", "[self]" or a draft model.')
        of_draft_models = [name for name in self.kind_settings if name in DRAFT_MODEL_SETTINGS]
        if self.model == SELF and (of_draft_models or self.revision):
            setting = of_draft_models[0] if of_draft_models else "revision"
            raise InputError(f"{setting} is set, but {SELF} has no draft model. Drop one of the two settings.")
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise InputError(
                f"prompt_lookup_min ({self.prompt_lookup_min}) must not exceed "
                f"prompt_lookup_max ({self.prompt_lookup_max})."
            )
        if self.shape is not None:
            self._check_shape(self.shape)
        if self.asynchronous and self.draft_tensor_parallel_size > 1:
            raise InputError(
                "speculative_async gives the draft model one device of its own, so it cannot be split among the "
                "target's. Drop that or speculative_draft_tensor_parallel_size."
            )
        if self.asynchronous and self.verification == "rejection":
            raise InputError(
                "speculative_async foresees the target's tokens by its noise, which the verification 'rejection' "
                "does not share. Drop one of them."
            )

    @property
    def kind_settings(self) -> list[str]:
        """The names of the settings in use that only one kind of drafter can honour."""
        in_use = {
            "method": self.method is not None,
            "exit_layer": self.exit_layer is not None,
            "speculative_async": self.asynchronous,
            "speculative_draft_tensor_parallel_size": self.draft_tensor_parallel_size > 1,
        }
        return [name for name, is_used in in_use.items() if is_used]

    def without_controller(self) -> "SpeculationConfig":
        """Only the controller can keep "auto" from being slower, so that decodes plainly. Others guess a chain."""
        if self.model is None or self.shape:
            return self
        if self.model == "auto" and not self.kind_settings:
            return SpeculationConfig(model=None)
        return replace(self, shape=(1,) * min(_FALLBACK_CHAIN, self.num_speculative_tokens or _FALLBACK_CHAIN))

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if not shape or min(shape) < 1:
            raise InputError("shape lists the children of a node at each depth, each at least 1: [2, 2, 1].")
        if len(shape) > MAX_GUESSES or sum(accumulate(shape, operator.mul)) > MAX_GUESSES:
            raise InputError(f"shape {shown(list(shape))} has more than {MAX_GUESSES} guesses. Choose a smaller tree.")
        if len(shape) > (self.num_speculative_tokens or MAX_GUESSES):
            raise InputError(
                f"shape is {len(shape)} deep, but num_speculative_tokens is {self.num_speculative_tokens}. "
                "Drop one of them."
            )


def merge_speculation(flat: Mapping[str, Any], dictionary: Mapping[str, Any]) -> SpeculationConfig:
    """Join `LLM`'s flat arguments, here under the dictionary's keys, with its `speculative_config`."""
    defaults = SpeculationConfig()
    refuse_unknown(dictionary, [*defaults.__dataclass_fields__], "key of speculative_config")
    # In the dictionary, as in vLLM's, None means that a key is not set.
    given = _with_plain_model({key: value for key, value in dictionary.items() if value is not None})
    for key, value in _with_plain_model(flat).items():
        if value != getattr(defaults, key) and given.setdefault(key, value) != value:
            raise InputError(
                f"speculative_config sets {key} to {shown(given[key])}, but {FLAT_NAMES[key]} is {shown(value)}. "
                "Give only one of them."
            )
    _apply_vllm_keys(given)
    if "exit_layer" in given and given.get("model", "auto") == "auto":
        given["model"] = SELF
    _refuse_idle_keys(given)
    if isinstance(given.get("shape"), str):
        given["shape"] = _chain(given["shape"], given.get("num_speculative_tokens"))
    if "prompt_lookup_min" in given:
        least = checked("prompt_lookup_min", given["prompt_lookup_min"], int)
        given.setdefault("prompt_lookup_max", max(least, defaults.prompt_lookup_max))
    return SpeculationConfig(**given)


def _with_plain_model(settings: Mapping[str, Any]) -> dict[str, Any]:
    model = settings.get("model")
    if isinstance(model, str) and model in _MODEL_ALIASES:
        return {**settings, "model": _MODEL_ALIASES[model]}
    return dict(settings)


def _apply_vllm_keys(given: dict[str, Any]) -> None:
    if given.get("draft_tensor_parallel_size") == 1:  # vLLM's examples give it with lookup too
        del given["draft_tensor_parallel_size"]
    method = given.pop("method", None)
    method = _METHOD_ALIASES.get(method, method) if isinstance(method, str) else method
    method = checked("method", method, Literal["ngram", "draft_model", _PUBLISHED] | None)
    if method == "ngram":
        given.setdefault("model", LOOKUP)
    model = given.get("model", "auto")
    if method in get_args(_PUBLISHED):
        given["method"] = method
    without_drafter = model is None or (model == SELF and "method" in given)
    if method is not None and (without_drafter or (method == "ngram") != (model == LOOKUP)):
        raise InputError(f"The method {method!r} does not go with the speculative model {shown(model)}. Drop one.")


def _refuse_idle_keys(given: Mapping[str, Any]) -> None:
    """Refuse a setting of something that the other settings turn off."""
    model = given.get("model", "auto")
    if "exit_layer" in given and (model == LOOKUP or "method" in given):
        idle, reason = ["exit_layer"], "only a head has an early exit"
    elif model is None:
        idle, reason = [key for key in given if key != "model"], "speculation is off"
    elif model == LOOKUP:
        idle, reason = [key for key in _DRAFT_MODEL_KEYS if key in given], f"{LOOKUP} has no draft model"
        if given.get("lookup") is False:
            raise InputError(
                f"{LOOKUP} is lookup, but lookup is false. For plain decoding, use speculative_model=None."
            )
    else:
        idle, reason = [key for key in _LOOKUP_KEYS if key in given and given.get("lookup") is False], "lookup is false"
    if not idle and "shape" in given:
        idle, reason = [key for key in _keys_that_shape_overrides(model) if given.get(key)], "shape fixes the tree"
    if idle:
        raise InputError(f"{FLAT_NAMES.get(idle[0], idle[0])} is set, but {reason}. Drop one of the two settings.")


def _keys_that_shape_overrides(model: str | None) -> tuple[str, ...]:
    """A fixed shape is filled by one drafter: the draft model if there is one."""
    return ("max_children",) if model == LOOKUP else ("max_children", "lookup", *_LOOKUP_KEYS)


def _chain(shape: str, length: Any) -> tuple[int, ...]:
    if shape != "chain":
        raise InputError(f'shape must be "chain" or a list of widths by depth such as [2, 2, 1], not {shown(shape)}.')
    if length is None or not 1 <= checked("num_speculative_tokens", length, int) <= MAX_GUESSES:
        raise InputError(f'The shape "chain" needs its length: num_speculative_tokens from 1 to {MAX_GUESSES}.')
    return (1,) * length
