import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.triton
ARCHITECTURES = ["80", "90", "100"]
SHARED_LIMIT = 99 << 10  # of one block on sm_86 and sm_89; sm_80 allows 163 KiB
LARGE_SHARED_LIMIT = 227 << 10  # on sm_90 and sm_100


@pytest.fixture(scope="module")
def compiled():
    """In a process of its own, because the interpreter changes Triton for good."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.cuda.compile_kernels", *ARCHITECTURES]
    return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[3]))


@pytest.fixture(params=ARCHITECTURES, ids="sm_{}".format)
def build(request, compiled):
    return compiled[request.param]


def test_every_kernel_that_the_back_end_launches_compiles(compiled):
    sources = (Path(__file__).parents[3] / "src/forerun/ops/cuda").glob("*.py")
    launched = {
        name for source in sources for name in re.findall(r"^ +(_\w+)\[.+\]\(", source.read_text(), re.MULTILINE)
    }
    assert {kernel["name"] for build in compiled.values() for kernel in build["kernels"]} == launched


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_stay_within_shared_memory(compiled, architecture):
    """A card can do without the tiles of many rows, so only those may count on a larger memory."""

    def limit(kernel):
        optional = kernel["name"].startswith("_multiply") and kernel["rows"] > 64
        return LARGE_SHARED_LIMIT if optional and architecture != "80" else SHARED_LIMIT

    assert [kernel for kernel in compiled[architecture]["kernels"] if kernel["shared"] > limit(kernel)] == []


def test_beyond_the_tiles_no_row_count_or_context_gets_machine_code_of_its_own(build):
    assert build["recompiled"] == 0


def test_products_use_tensor_cores_and_pipelined_loads(build):
    products = [kernel for kernel in build["kernels"] if kernel["name"].startswith(("_multiply", "_attend"))]
    assert [kernel for kernel in products if not (kernel["tensor_cores"] and kernel["pipelined"])] == []


def test_no_registers_spill(build):
    allowed = {"_rotate": 40, "_store": 40}  # the sine and cosine of a huge angle use a small array
    assert [kernel for kernel in build["kernels"] if kernel["stack"] > allowed.get(kernel["name"], 0)] == []


def test_angles_and_noise_avoid_the_cards_rough_sine_and_logarithm(build):
    assert [kernel for kernel in build["kernels"] if kernel["rough_maths"]] == []
