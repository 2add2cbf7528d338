"""Which device a setting means."""

import logging
import re

import torch

from forerun.errors import InputError

logger = logging.getLogger("forerun.ops")

_LEAST_CAPABILITY = (8, 0)  # Ampere: bfloat16 and asynchronous copies


def find_device(name: str) -> torch.device:
    """The setting "auto" means the current GPU if there is one that the kernels can run on, and else the CPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name):
        raise InputError(f"There is no device {name!r}. Choose auto, cpu or cuda.")
    if name == "cpu":
        return torch.device("cpu")
    _, _, index = name.partition(":")
    cause = why_no_gpu(int(index) if index else None)
    if cause is None:
        return torch.device("cuda", int(index) if index else torch.cuda.current_device())
    if name != "auto":
        raise InputError(f"The device {name} cannot be used: {cause}. Choose the device cpu, or auto.")
    if torch.cuda.is_available():
        logger.info("Running on the CPU: %s.", cause)
    return torch.device("cpu")


def why_no_gpu(index: int | None = None) -> str | None:
    if torch.version.cuda is None:
        return f"this PyTorch ({torch.__version__}) was built without CUDA"
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    if index is not None and index >= torch.cuda.device_count():
        return f"PyTorch finds only {torch.cuda.device_count()} GPUs"
    if torch.cuda.get_device_capability(index) < _LEAST_CAPABILITY:
        return f"the {torch.cuda.get_device_name(index)} is older than compute capability 8.0 (A100, RTX 30)"
    return None
