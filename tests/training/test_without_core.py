"""An install without the C++ core, in a process of its own."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
sys.modules["forerun.ops.cpu._core"] = None
import torch
from forerun.config import EngineConfig
from forerun.training.offline import fitting_threads

torch.set_num_threads(3)
print(fitting_threads(EngineConfig(model="any")))
"""


@pytest.mark.slow
def test_training_imports_and_takes_the_threads_of_pytorch(monkeypatch):
    monkeypatch.setenv("FORERUN_NUM_THREADS", "4")  # in place of the cores of the machine, which also bound them
    ended = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert ended.stdout == "3\n", ended.stderr
