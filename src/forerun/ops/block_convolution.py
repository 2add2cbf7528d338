"""The arithmetic of `ConvolveBlocks`. Only a drafter's few rows need it, so every back end leaves it to PyTorch."""

import torch
from torch import Tensor


def convolve_blocks(x: Tensor, base: Tensor, dynamic: Tensor, size: int) -> Tensor:
    rows, width = len(x), base.shape[-2]
    dynamic = dynamic.reshape(rows, width, -1, 1)
    kernels = (base.view(width, dynamic.shape[2], -1) + dynamic).flatten(2)
    places = torch.arange(rows, device=x.device)[:, None] % size
    out = kernels[:, 0] * x
    for back in range(1, width):
        out += kernels[:, back] * x.roll(back, 0).where(places >= back, 0)
    return out
