"""PEFT LoRA adapters, merged into their base one tensor at a time."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.checkpoints.names import short_name
from forerun.checkpoints.safetensors import StoredTensor, list_tensors
from forerun.checkpoints.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from forerun.config.model_fields import Fields, read_json
from forerun.errors import ModelError

_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
    "ensure_weight_tying",
)
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights too
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<table_side>[AB]))")
_ROWS_AT_ONCE = 1024  # bounds the float32 copy


@dataclass(frozen=True)
class LoraConfig:
    source: Source
    base: str
    revision: str | None
    alpha: float
    alpha_pattern: dict[str, float]
    rank_stabilized: bool

    @classmethod
    def read(cls, source: Source, onto: Source | None = None) -> "LoraConfig":
        fields = Fields(read_json(source.folder / ADAPTER_CONFIG), f"the {ADAPTER_CONFIG} of {source.name}")
        for key, supported in (("peft_type", ["LORA"]), ("init_lora_weights", _PLAIN_INITS)):
            if fields.get(key, supported[0]) not in supported:
                raise _refusal(source, f"{key} {fields.get(key)!r}")
        for key in _UNSUPPORTED:
            if fields.get(key):
                raise _refusal(source, key)
        fields.allow_only("task_type", ["CAUSAL_LM"])
        base = onto.name if onto else fields.get("base_model_name_or_path")
        if not isinstance(base, str):
            raise fields.invalid("base_model_name_or_path", "a hub id or a folder")
        alphas = fields.section("alpha_pattern")
        try:
            pattern = {re.compile(rf"(.*\.)?({key})").pattern: alphas.number(key) for key in alphas.values}
        except re.error as error:
            raise fields.invalid("alpha_pattern", "keyed by regular expressions") from error
        alpha = fields.number("lora_alpha", 8)
        return cls(source, base, fields.get("revision"), alpha, pattern, fields.flag("use_rslora"))

    def scale(self, module: str, rank: int) -> float:
        alphas = (alpha for pattern, alpha in self.alpha_pattern.items() if re.fullmatch(pattern, module))
        return next(alphas, self.alpha) / (math.sqrt(rank) if self.rank_stabilized else rank)


class Adapter:
    """An adapter's tensors, under the short names of the base's tensors that they change."""

    def __init__(self, config: LoraConfig) -> None:
        self._config = config
        self.replacements: dict[str, StoredTensor] = {}
        """Whole tensors: `modules_to_save`, and trained biases."""
        self._factors: dict[str, dict[str, StoredTensor]] = {}
        self._modules: dict[str, str] = {}
        for tensor in list_tensors(config.source.folder / ADAPTER_WEIGHTS):
            name = tensor.name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if factor := _FACTOR.fullmatch(name):
                target = short_name(factor["module"] + ".weight")
                self._modules[target] = factor["module"]
                self._factors.setdefault(target, {})[factor["side"] or factor["table_side"]] = tensor
            elif ".lora_" in name:
                raise _refusal(config.source, f"the tensor {name}")
            else:
                self.replacements[short_name(name)] = tensor

    @property
    def targets(self) -> set[str]:
        return {*self.replacements, *self._factors}

    def merge(self, name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """`weight` plus its low-rank update, if it has one. A linear layer's must be [outputs, inputs]."""
        if name not in self._factors:
            return weight
        left, right = self._read_factors(name, weight.shape)
        scale = self._config.scale(self._modules[name], rank=len(right))
        merged = torch.empty(weight.shape, dtype=dtype)
        for start in range(0, len(weight), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            merged[rows] = torch.addmm(weight[rows].float(), left[rows], right, alpha=scale)
        return merged

    def _read_factors(self, name: str, shape: torch.Size) -> tuple[Tensor, Tensor]:
        factors = self._factors[name]
        if len(factors) == 2 and all(len(factor.shape) == 2 for factor in factors.values()):
            a, b = (factors[side].read().float() for side in "AB")
            left, right = (a.T, b.T) if factors["A"].name.endswith("embedding_A") else (b, a)
            if left.shape[1] == len(right) and (len(left), right.shape[1]) == shape:
                return left, right
        found = ", ".join(f"{side} is {list(factor.shape)}" for side, factor in sorted(factors.items()))
        raise ModelError(
            f"The adapter {self._config.source.name} does not fit {self._config.base}: {self._modules[name]} is "
            f"{list(shape)}, but its factor {found}. Check base_model_name_or_path in its {ADAPTER_CONFIG}."
        )


def _refusal(source: Source, feature: str) -> ModelError:
    return ModelError(
        f"The adapter {source.name} uses {feature}, which Forerun cannot merge. "
        "Merge it with PEFT's merge_and_unload(), save the result, and load that folder."
    )
