import shutil
import subprocess
import sys

import pytest

from forerun.parallel import lifeline

pytestmark = pytest.mark.ranks

PRIVATE_NETWORK = ["unshare", "--map-root-user", "--net"]
SCRIPT = """
import runpy, subprocess, sys, time

module = runpy.run_path(sys.argv[1])  # the package would import torch
subprocess.run("ip link set lo up".split(), check=True)
listener = module["listen"]("127.0.0.1")
line = module["Lifeline"](*listener.getsockname(), silence=2)
time.sleep(3)
print(line.is_cut())
subprocess.run("ip link set lo down".split(), check=True)
for _ in range(200):
    time.sleep(0 if line.is_cut() else 0.1)
print(line.is_cut())
"""


def test_a_process_may_be_silent_for_any_time_but_its_machine_may_not():
    if not all(map(shutil.which, ["unshare", "ip"])) or subprocess.run([*PRIVATE_NETWORK, "true"]).returncode:
        pytest.skip("needs a network namespace")
    command = [*PRIVATE_NETWORK, sys.executable, "-c", SCRIPT, lifeline.__file__]
    assert subprocess.check_output(command, text=True).split() == ["False", "True"]
