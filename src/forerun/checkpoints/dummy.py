"""Random weights, for timing a shape that is not at hand and for checking a back end."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.checkpoints.tensors import TensorSource
from forerun.ops.blocks import BlockFormat, QuantizedMatrix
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


class BlankTensors(TensorSource):
    """Zeros that take no memory, whatever their shape."""

    def read(self, parts: Sequence[Part]) -> list[Tensor]:
        return [torch.zeros((), dtype=torch.float16).expand(part.shape) for part in parts]


def random_blocks(
    form: BlockFormat, outputs: int, inputs: int, generator: torch.Generator | None = None
) -> QuantizedMatrix:
    """Codes and integer scales span their whole range. The weights have a spread of about 1 / sqrt(inputs)."""

    def integers(low: int, high: int, run: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high, (outputs, -(-inputs // run)), generator=generator).to(dtype)

    def floats(size: float) -> Tensor:
        return (torch.randn(outputs, -(-inputs // form.block), generator=generator) * size).to(
            getattr(torch, form.scale_type)
        )

    codes = integers(0, 2**form.bits, 1, torch.uint8)
    if form.fp8:
        codes[codes % 128 == 127] = 0  # NaN
    minimums = form.offset == "minimum"
    low, high = (0, 2**form.group_bits) if minimums else (-128, 128) if form.group == 16 else (-32, 32)
    level = 100 if form.fp8 else max(form.table) / 2 if form.table else 2**form.bits / 3
    unit = inputs**-0.5 / (high / 2 if form.group else 1)
    return QuantizedMatrix(
        form,
        codes,
        floats(unit / level),
        floats(unit) if minimums else None,
        integers(0, 2**form.bits, form.block, torch.uint8) if form.offset == "zero_point" else None,
        integers(low, high, form.group, torch.int8) if form.group else None,
        integers(low, high, form.group, torch.int8) if form.group and minimums else None,
    )
