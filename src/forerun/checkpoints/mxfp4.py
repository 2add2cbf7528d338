"""MXFP4, which both GGUF and gpt-oss's safetensors hold: four-bit floats, and a power of two for every 32."""

import torch
from torch import Tensor

from forerun.ops.blocks import E2M1_LEVELS, BlockFormat

MXFP4 = BlockFormat(4, 32, table=E2M1_LEVELS, scale_type="bfloat16")

_HALVED_POWERS = torch.tensor([2.0 ** (exponent - 128) for exponent in range(256)]).bfloat16()


def mxfp4_scales(exponents: Tensor) -> Tensor:
    return _HALVED_POWERS[exponents.int()]
