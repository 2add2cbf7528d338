"""The back ends that the contract tests run on. A new back end joins by adding its factories to BACK_ENDS."""

from functools import partial

import pytest
import torch

from forerun.ops.cpu import CpuOps, instruction_sets

BACK_ENDS = {f"cpu-{isa}": partial(CpuOps, isa, threads=2) for isa in instruction_sets()}


@pytest.fixture(params=[*BACK_ENDS, pytest.param("cuda", marks=pytest.mark.triton)])
def ops(request):
    """Each back end but the reference, which is what they are compared with."""
    return request.getfixturevalue("triton_ops") if request.param == "cuda" else BACK_ENDS[request.param]()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
