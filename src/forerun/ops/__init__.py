"""Kernels behind one interface, `Ops`, with a back end for each kind of hardware."""

import functools
import logging

import torch

from forerun.errors import InputError
from forerun.ops.base import Ops
from forerun.ops.devices import device_for
from forerun.ops.reference import ReferenceOps

logger = logging.getLogger("forerun.ops")

_HOW_TO_BUILD = "Install GCC or Clang and Python's headers, then reinstall forerun with pip's --no-cache-dir."
_HOW_TO_GET_TRITON = "Install it with: pip install triton"


def create_ops(backend: str = "auto", device: str = "auto", threads: int | None = None) -> Ops:
    """The back end of this name. "auto" is the device's own or, where that cannot be loaded, the reference."""
    if backend not in ("auto", "cpu", "cuda", "reference"):
        raise InputError(f"There is no back end {backend!r}. Choose auto, cpu, cuda or reference.")
    if backend == "cpu" and device.startswith("cuda"):
        raise InputError(f"The cpu back end cannot run on the device {device}. Leave out one of the two.")
    place = device_for(backend, device)
    if backend == "reference":
        return ReferenceOps(place)
    if backend == "cuda" or place.type == "cuda":
        return _create_cuda_ops(place, required=backend == "cuda")
    try:
        from forerun.ops.cpu import CpuOps
    except ImportError as error:
        if backend == "cpu":
            raise InputError(f"The C++ core cannot be loaded ({error}). {_HOW_TO_BUILD}") from error
        _warn_once("The C++ core", str(error), _HOW_TO_BUILD)
        return ReferenceOps()
    return CpuOps(threads=threads)


def _create_cuda_ops(device: torch.device, required: bool) -> Ops:
    try:
        import triton

        from forerun.ops.cuda.backend import CudaOps
    except ImportError as error:
        if required:
            raise InputError(f"Triton cannot be loaded ({error}). {_HOW_TO_GET_TRITON}") from error
        _warn_once("Triton", str(error), _HOW_TO_GET_TRITON)
        return ReferenceOps(device)
    if (device.type == "cpu") != triton.knobs.runtime.interpret:
        raise InputError("The cuda back end runs on the device cpu if TRITON_INTERPRET=1 is set, and else on a GPU.")
    return CudaOps(device)


@functools.cache
def _warn_once(missing: str, cause: str, remedy: str) -> None:
    logger.warning(
        "%s cannot be loaded (%s), so Forerun runs on plain PyTorch: much slower, and a seed's text may "
        "vary with speculation and batching. %s",
        missing,
        cause,
        remedy,
    )
