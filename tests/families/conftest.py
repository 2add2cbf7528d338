from functools import cache

import pytest
import torch

from tests.families.cases import build, config_of


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """Gives the case of a name, which is built once."""
    return cache(lambda name: build(tmp_path_factory.mktemp(name), config_of(name)))


@pytest.fixture
def case(cases, name):
    return cases(name)


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads that wait for each other make tiny models many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and "large" not in item.config.option.markexpr:
        pytest.skip("downloads gigabytes: make weights-check")
