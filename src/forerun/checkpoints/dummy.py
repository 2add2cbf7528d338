"""Random weights, for timing a shape that is not at hand and for checking a back end."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.checkpoints.tensors import TensorSource
from forerun.ops.parameters import Part


def random_tensor(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same for one name on one kind of device. A matrix keeps its input's spread, so activations stay finite."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    middle = 1.0 if len(shape) == 1 and not name.endswith("bias") else 0.0  # a gain
    reach = (3 / shape[-1]) ** 0.5 if len(shape) > 1 else 0.1
    return torch.empty(shape, dtype=dtype, device=device).uniform_(middle - reach, middle + reach, generator=generator)


@dataclass(frozen=True)
class RandomTensors(TensorSource):
    dtype: torch.dtype
    device: torch.device

    def read(self, parts: Sequence[Part]) -> list[Tensor]:
        return [random_tensor(part.name, part.shape, self.dtype, self.device) for part in parts]
