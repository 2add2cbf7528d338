"""An NVIDIA GPU. This needs no Triton, since the reference back end runs there too."""

from collections.abc import Callable
from typing import Any

import torch

from forerun.ops.host_memory import memory_limit
from forerun.ops.platform import Memory, Platform

_LARGE_CARD_BYTES = 70 << 30


def step_sizes(card: str, memory: float) -> dict[str, int]:
    """Those of vLLM's server, whose authors found that long steps slow an A100 down."""
    if memory >= _LARGE_CARD_BYTES and "a100" not in card.lower():
        return {"max_num_seqs": 1024, "max_num_batched_tokens": 8192}
    return {"max_num_seqs": 256, "max_num_batched_tokens": 2048}


class CudaPlatform(Platform):
    queues_work = True
    multiplications = 3e13
    bulk_rows = 2048
    general_drafter_bytes = 2e9  # its 30 layers take about a millisecond however few bytes they read
    library_dtype = "bfloat16"
    data_batch = 64, 1024
    data_quantization = None

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @property
    def name(self) -> str:
        return self._card.name

    def memory(self) -> Memory:
        self.release_memory()
        available, total = torch.cuda.mem_get_info(self._device)
        if not self._card.is_integrated:
            return Memory(total, available)
        # With unified memory, as on a DGX Spark or a Jetson, the driver counts the page cache as used.
        host_total, available = memory_limit()
        return Memory(min(total, host_total), available, shared=True)

    def autocast(self) -> torch.autocast:
        return torch.autocast("cuda", enabled=False)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def step_sizes(self) -> dict[str, int]:
        return step_sizes(self.name, self._card.total_memory)

    def rated_bandwidth(self) -> float | None:
        kilohertz, bits = self._card.memory_clock_rate, self._card.memory_bus_width
        return 2 * kilohertz * 1e3 * bits / 8 or None  # two transfers a cycle

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_reserved(self._device)

    def memory_taken_by(self, work: Callable[[], object]) -> int:
        self.release_memory()
        torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_reserved(self._device)
        work()
        return self.peak_memory() - before

    @property
    def _card(self) -> Any:
        return torch.cuda.get_device_properties(self._device)
