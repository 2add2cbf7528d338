"""The contract of a family."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Gguf
from forerun.ops.recording import Storage, Value, Weights

# Far beyond any published model. They bound the work of recording a config that is wrong.
MOST_LAYERS = 1024
MOST_HEADS = 4096
MOST_HEAD_DIM = 4096
MOST_CONV_WIDTH = 64


class Family(ABC):
    """A config, read and checked, and the forward pass that it stands for. That runs once, to record a program."""

    architectures: ClassVar[tuple[str, ...]]
    """The classes of transformers that it computes."""
    defaults: ClassVar[dict[str, Any]] = {}
    """What transformers assumes for a field that is absent, which except for a section is not the same as null."""
    per_layer_fields: ClassVar[tuple[str, ...]] = ()
    """What `per_layer_config` may set for single layers."""
    gguf: ClassVar[Gguf]
    """How llama.cpp's converter writes it. A family that only inherits this is never read from a GGUF file."""
    unused: tuple[str, ...] = ()
    """Regular expressions for tensors that its checkpoints may hold and its forward pass does not read."""

    vocab_size: int
    hidden_size: int
    layers: int
    context: int

    def __init__(self, name: str, config: Fields) -> None:
        sections = {key: value for key, value in self.defaults.items() if isinstance(value, dict)}
        unset = {key: value for key, value in sections.items() if config.get(key) is None}
        config = replace(config, values=self.defaults | config.values | unset)
        config.allow_only("is_causal", [True])
        self.name = name
        stored = config.get("dtype", config.get("torch_dtype"))
        self.dtype: Storage = stored if stored in ("float16", "bfloat16") else "float32"
        self.per_layer = _read_per_layer(config.section("per_layer_config"), self.per_layer_fields)
        self.read(config)

    @abstractmethod
    def read(self, config: Fields) -> None:
        """Check the whole config, so that a refusal comes before any download. Sets the four sizes."""

    @abstractmethod
    def forward(self, weights: Weights) -> Value:
        """The logits. It taps the hidden state after the embeddings and after each layer."""


def _read_per_layer(section: Fields, allowed: tuple[str, ...]) -> dict[int, dict[str, Any]]:
    for key in section.values:
        if not key.isdecimal() or len(key) > 9:
            raise section.invalid(key, "left out, since it is not the number of a layer")
        layer = section.section(key)
        for field in layer.values.keys() - allowed:
            layer.allow_only(field, [None])
    return {int(key): section.section(key).values for key in section.values}
