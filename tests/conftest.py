import os
import tempfile

import pytest

from tests.gpu import pytest_collection_modifyitems as pytest_collection_modifyitems
from tests.gpu import triton_ops as triton_ops
from tests.tiny import write_perturbed_copy, write_tiny_model


def pytest_configure(config):
    """No test, and no process that one starts, sees the user's cache. Only small models are kept in the tests' own."""
    folder = tempfile.TemporaryDirectory(prefix="forerun-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ.update(FORERUN_CACHE=folder.name, FORERUN_PACKED_GB="0.5")
    os.environ.pop("CI", None)  # where it is set, transformers' own warnings reach caplog


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def tiny_drafter(tiny_target, tmp_path_factory):
    """Foresees the target often, but not always."""
    return write_perturbed_copy(tiny_target, tmp_path_factory.mktemp("drafter"))
