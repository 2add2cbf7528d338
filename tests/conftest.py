import pytest

from tests.gpu import pytest_collection_modifyitems as pytest_collection_modifyitems
from tests.gpu import triton_ops as triton_ops
from tests.tiny import write_perturbed_copy, write_tiny_model


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def tiny_drafter(tiny_target, tmp_path_factory):
    """Foresees the target often, but not always."""
    return write_perturbed_copy(tiny_target, tmp_path_factory.mktemp("drafter"))
