"""Copies from the host that do not wait for the device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

HOST = torch.device("cpu")


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """The array on the device, queued behind the work that is already there. On a CPU it shares the array's memory."""
    tensor = torch.from_numpy(array)
    if device == HOST:
        return tensor
    if device.type != "cuda":
        return tensor.to(device)
    # PyTorch reuses a pinned block only after the copy from it has ended.
    return tensor.pin_memory().to(device, non_blocking=True)
