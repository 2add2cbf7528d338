"""The contract of a family."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.ops.recording import Storage, Value, Weights


class Family(ABC):
    """A config, read and checked, and the forward pass that it stands for. That runs once, to record a program."""

    architectures: ClassVar[tuple[str, ...]]
    """The classes of transformers that it computes."""
    defaults: ClassVar[dict[str, Any]] = {}
    """What transformers assumes for a field that is absent, which for some is not the same as null."""
    unused: tuple[str, ...] = ()
    """Regular expressions for tensors that its checkpoints may hold and its forward pass does not read."""

    vocab_size: int
    hidden_size: int
    layers: int
    context: int

    def __init__(self, config: Fields, max_model_len: int | None) -> None:
        self.name: str = config.get("model_type")
        self.max_model_len = max_model_len
        """The length that was asked for, if any. Whatever depends on a text's length is fixed by it."""
        stored = config.get("dtype", config.get("torch_dtype"))
        self.dtype: Storage = stored if stored in ("float16", "bfloat16") else "float32"
        self.read(config)

    @abstractmethod
    def read(self, config: Fields) -> None:
        """Check the whole config, so that a refusal comes before any download. Sets the four sizes."""

    @abstractmethod
    def forward(self, weights: Weights) -> Value:
        """The logits. It taps the hidden state after the embeddings and after each layer."""
