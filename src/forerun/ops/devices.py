"""Which device a setting means."""

import logging
import re
from collections.abc import Iterator

import torch

from forerun.config import EngineConfig
from forerun.errors import InputError
from forerun.ops.cuda.platform import CudaPlatform
from forerun.ops.platform import HostPlatform, Platform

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


def device_for(backend: str, device: str) -> torch.device:
    """A back end that has only one kind of device settles "auto"."""
    return find_device(backend if device == "auto" and backend in ("cpu", "cuda") else device)


def platform_of(device: torch.device) -> Platform:
    if device.type == "cpu":
        return HostPlatform()
    if device.type == "cuda":
        return CudaPlatform(device)
    raise InputError(f"Forerun does not support the device {device}. Choose auto, cpu or cuda.")


def with_device_defaults(config: EngineConfig) -> EngineConfig:
    """With the device's own step sizes, where none were given. The reference back end is too slow for a GPU's."""
    if config.device == "cpu" or config.backend in ("cpu", "reference") or why_no_gpu():
        return config
    return config.with_defaults(**platform_of(find_device(config.device)).step_sizes())


def describe_gpus() -> Iterator[str]:
    """A line for each GPU of this machine, or the reason that there is none to use."""
    if cause := why_no_gpu():
        yield f"none to use: {cause}"
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        yield (
            f"cuda:{index} {card.name}, sm_{card.major}{card.minor}, {card.multi_processor_count} multiprocessors, "
            f"{card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
        )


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
