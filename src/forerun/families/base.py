"""The contract of a family."""

from abc import ABC, abstractmethod
from typing import ClassVar

from forerun.config.model_fields import Fields
from forerun.ops.types import Storage
from forerun.runtime.loader import Loader
from forerun.runtime.spec import ModelSpec
from forerun.runtime.transformer import Transformer


class Family(ABC):
    """Maps a config and a checkpoint's tensors to blocks."""

    architectures: ClassVar[tuple[str, ...]]
    """The classes of transformers that it computes."""
    spec: ModelSpec

    @abstractmethod
    def __init__(self, config: Fields) -> None:
        """Read and check the whole config, so that a refusal comes before any download. Sets `spec`."""

    @abstractmethod
    def load(self, loader: Loader) -> Transformer: ...


def stored_dtype(config: Fields) -> Storage:
    dtype = config.get("dtype", config.get("torch_dtype"))
    return dtype if dtype in ("float16", "bfloat16") else "float32"
