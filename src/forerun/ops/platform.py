"""What a kind of device is like, whichever back end runs on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from forerun.ops.host_memory import memory_limit
from forerun.ops.types import Storage


class Memory(NamedTuple):
    """The bytes of one memory."""

    total: int
    available: int
    ranks: int = 1
    """How many ranks keep their part of the target in it."""
    shared: bool = False
    """Whether it is the machine's RAM, which every other program needs too."""


class Platform(ABC):
    """Code outside `ops` asks this for what it needs to know, and never for the kind of device."""

    queues_work: bool
    """Whether a call returns before its result is ready. Reading any value back then waits for all earlier work."""
    takes_memory_on_use = False
    """Whether a tensor takes memory only as its pages are written, and not as soon as it is made."""
    multiplications: float
    """Roughly how many it does in a second, for sizing work that nobody has timed."""
    bulk_rows: int
    """Rows with which a pass over a prompt is sure to reach its full speed."""
    general_drafter_bytes: float
    """The least that a target's pass must read for a level of the general drafter to cost about a fifth as much."""
    library_dtype: Storage
    """The type in which PyTorch's own matmuls are a fair yardstick."""
    data_batch: tuple[int, int]
    """Sequences at once, and tokens in a pass, for generating training data."""
    data_quantization: Literal["int8"] | None
    """The target's default storage for that job."""

    @property
    @abstractmethod
    def name(self) -> str:
        """As a benchmark's report gives it."""

    @abstractmethod
    def memory(self) -> Memory:
        """The page cache counts as available."""

    @abstractmethod
    def autocast(self) -> torch.autocast:
        """Mixed precision for training, where that is faster."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all queued work, as one must before reading a clock."""

    def release_memory(self) -> None:  # noqa: B027
        """Give back the memory that PyTorch keeps for reuse."""

    def step_sizes(self) -> dict[str, int]:
        """The defaults of `EngineConfig` that differ here."""
        return {}

    def rated_bandwidth(self) -> float | None:
        """Bytes a second, if the maker states them."""
        return None

    def peak_memory(self) -> int | None:
        """The most of the device's own memory that this process has held. None if the device has none."""
        return None

    def memory_taken_by(self, work: Callable[[], object]) -> int:
        """The most that `work` adds at any moment. Only for a platform that has a `peak_memory`."""
        raise NotImplementedError


class HostPlatform(Platform):
    """The CPU, with the machine's RAM."""

    name = "cpu"
    queues_work = False
    takes_memory_on_use = True
    multiplications = 5e10  # two cores
    bulk_rows = 64
    general_drafter_bytes = 0.5e9
    library_dtype = "float32"
    data_batch = 32, 256
    data_quantization = "int8"  # faster than floats, and it teaches nearly the same

    def memory(self) -> Memory:
        return Memory(*memory_limit(), shared=True)

    def autocast(self) -> torch.autocast:
        """A CPU with bfloat16 instructions trains a third faster in them. Others would only emulate them."""
        return torch.autocast("cpu", torch.bfloat16, enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16")))
