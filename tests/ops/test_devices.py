import sys
from unittest import mock

import pytest
import torch

from forerun.errors import InputError
from forerun.ops import create_ops


@pytest.fixture
def two_gpus(monkeypatch):
    """The first is an H100, and the second a T4."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "get_device_capability": lambda index: (7, 5) if index else (9, 0),
        "get_device_name": lambda index: "T4",
    }
    with mock.patch.multiple(torch.cuda, **cuda):
        yield


def chosen(*settings):
    ops = create_ops(*settings)
    return ops.name, str(ops.device)


@pytest.mark.triton
def test_auto_takes_the_gpu_unless_told_otherwise(two_gpus, monkeypatch):
    monkeypatch.setattr("triton.knobs.runtime.interpret", False)
    monkeypatch.setitem(
        sys.modules, "forerun.ops.cuda.backend", mock.Mock(CudaOps=lambda device: ("cuda", str(device)))
    )
    assert create_ops() == create_ops("cuda") == create_ops("auto", "cuda:0") == ("cuda", "cuda:0")
    assert chosen("reference") == ("reference", "cuda:0")
    assert chosen("cpu") == chosen("auto", "cpu") == ("cpu", "cpu")
    with pytest.raises(InputError, match="TRITON_INTERPRET"):
        create_ops("cuda", "cpu")


def test_without_triton_auto_warns_and_cuda_is_refused(two_gpus, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert chosen() == ("reference", "cuda:0")
    assert "pip install triton" in caplog.text
    with pytest.raises(InputError, match="pip install triton"):
        create_ops("cuda")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [(("auto", "cuda:1"), "T4 is older"), (("auto", "cuda:2"), "only 2 GPUs"), (("cpu", "cuda"), "cannot run on")],
)
def test_a_gpu_that_cannot_be_used_is_refused_with_the_cause(two_gpus, settings, cause):
    with pytest.raises(InputError, match=cause):
        create_ops(*settings)


@pytest.mark.parametrize("settings", [("auto", "cuda"), ("cuda", "auto")])
def test_cuda_is_refused_where_there_is_no_gpu(settings):
    with pytest.raises(InputError, match=r"without CUDA|finds no GPU"):
        create_ops(*settings)
