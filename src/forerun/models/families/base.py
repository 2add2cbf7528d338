"""The contract of a family."""

from abc import ABC, abstractmethod
from typing import ClassVar

from forerun.models.fields import Fields
from forerun.models.loader import Loader
from forerun.models.spec import ModelSpec
from forerun.models.transformer import Transformer
from forerun.ops.types import Storage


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
