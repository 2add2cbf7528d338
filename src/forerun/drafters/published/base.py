"""The contract of a kind of published drafter, and the checks that the kinds share."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from forerun.checkpoints.tensors import TensorSource
from forerun.config.model_fields import Fields
from forerun.drafters.published.target import Target
from forerun.errors import ModelError
from forerun.families.llama import Llama
from forerun.ops.program import Program
from forerun.ops.recording import Storage, Value, Weights
from forerun.speculation.drafter import Drafter

_Layers = TypeVar("_Layers", bound=Llama)


class Published(ABC):
    """A drafter's config, read and checked against its target's, and the programs that it stands for."""

    name: ClassVar[str]
    """The source of its guesses in outputs and metrics."""
    title: ClassVar[str]
    """Names the kind in messages."""
    methods: ClassVar[tuple[str, ...]]
    """What vLLM's `method` may be for it."""
    architectures: ClassVar[tuple[str, ...]] = ()
    speculators_types: ClassVar[tuple[str, ...]] = ()
    drafter: ClassVar[type[Drafter]]
    """The `TappedDrafter` that runs its programs, and says which it needs."""
    self_loaded: ClassVar[tuple[str, ...]] = ()
    """Programs that are counted and checked with the others, but that its drafter loads for itself."""
    unused: ClassVar[tuple[str, ...]] = ()
    """Regular expressions for tensors that its checkpoints may hold and its programs do not read."""
    reads_streams: ClassVar[bool] = False
    """Whether it can draft for a target that has several residual streams."""

    taps: tuple[int, ...]
    """After how many of the target's layers it reads the hidden states, in ascending order."""
    layers: Llama
    """The family of its own layers."""
    vocabulary: Tensor | None = None
    """The target's token for each of its logits, if it has fewer."""

    def __init__(self, source: str, config: Fields, target: Target) -> None:
        self.source = source
        self.target = target
        self.from_speculators = config.get("speculators_model_type") is not None
        stored = config.get("dtype", config.get("torch_dtype"))
        self.dtype: Storage = stored if stored in ("float16", "bfloat16", "float32") else target.spec.dtype
        if target.spec.last_norm is None and not self.reads_streams:
            raise self.foreign("it reads one residual stream, and this one has several")
        self.read(config)

    @classmethod
    def claims(cls, config: Fields) -> bool:
        """Whether a checkpoint with this config is a drafter of this kind."""
        if layout := config.get("speculators_model_type"):
            return layout in cls.speculators_types
        return config.get("architectures") in [[architecture] for architecture in cls.architectures]

    @classmethod
    def is_built_into(cls, target: Target) -> bool:
        """Whether the target's own checkpoint holds a drafter of this kind."""
        return False

    @abstractmethod
    def read(self, config: Fields) -> None:
        """Check the whole config, so that a refusal comes before any download. Sets `taps` and `layers`."""

    @abstractmethod
    def record(self, tensors: TensorSource) -> dict[str, Program]:
        """Its programs. `tensors` says which of the optional ones there are, and gives those that are no weights."""

    def working_floats(self, sequences: int) -> int:
        """The most that it keeps within a step, beyond the buffers of a pass."""
        return 0

    @property
    def tapped_width(self) -> int:
        return len(self.taps) * self.target.spec.tap_width

    def read_layers(self, family: type[_Layers], config: Fields, **changes: Any) -> _Layers:
        config = replace(config, values=config.values | changes)
        return family(self.source, config)

    def match(self, what: str, own: int, targets: int) -> None:
        if own != targets:
            raise self.foreign(f"its target's {what} is {own:,}, and this one's is {targets:,}")

    def foreign(self, cause: str) -> ModelError:
        return ModelError(
            f"The {self.title} in {self.source} was made for another model than {self.target.checkpoint.name}: "
            f"{cause}. Choose a drafter that was trained for this model."
        )

    def read_taps(self, config: Fields, key: str, default: list[int], outputs: bool = False) -> tuple[int, ...]:
        """Some layouts number the layers whose inputs they read, and some those whose `outputs`.

        The latter were trained on transformers' list of states, whose last is after the final norm and not a tap.
        """
        layers, numbers = self.target.spec.layers, config.integers(key, default)
        self.match("number of layers", config.integer("num_target_layers", layers), layers)
        taps = tuple(number + outputs for number in numbers)
        if taps and taps == tuple(sorted(set(taps))) and taps[0] >= 0 and taps[-1] <= layers - outputs:
            return taps
        if not taps or (config.get(key) and taps != tuple(sorted(set(taps)))):
            raise config.invalid(key, "a list of layers in ascending order")
        raise self.foreign(f"it reads the layers {numbers}, and this one has {layers}")

    def read_vocabulary(self, tensors: TensorSource, size: int) -> None:
        """`d2t` holds what to add to a logit's number, and `t2d` marks the tokens that are reached so."""
        whole = self.target.spec.vocab_size
        if size == whole:
            return
        tokens = torch.arange(size) + tensors.integers("d2t", size)
        is_valid = tokens.min() >= 0 and tokens.max() < whole and len(tokens.unique()) == size
        if not is_valid or (tensors.holds("t2d") and not tensors.integers("t2d", whole)[tokens].all()):
            raise ModelError(
                f"d2t in {self.source} does not hold offsets to {size:,} different tokens among the target's "
                f"{whole:,}, as t2d marks them. Download or convert the drafter again."
            )
        self.vocabulary = tokens

    def embed(self, weights: Weights, tensors: TensorSource) -> Value:
        """With its own table if it has one, and else with the target's."""
        if tensors.holds("embed_tokens.weight"):
            return weights.embed("embed_tokens", self.target.spec.vocab_size, self.layers.hidden_size)
        self.match("hidden size", self.layers.hidden_size, self.target.spec.hidden_size)
        return self.target.embed(weights)

    def logits(self, weights: Weights, tensors: TensorSource, x: Value, size: int) -> Value:
        """With its own output layer if it has one or needs one, and else with the target's."""
        spec = self.target.spec
        if tensors.holds("lm_head.weight") or (size, x.span.width) != (spec.vocab_size, spec.hidden_size):
            return weights.linear(x, "lm_head", size)
        return self.target.logits(x)
