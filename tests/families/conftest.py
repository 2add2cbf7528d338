from functools import cache

import pytest

from tests.families.cases import build, config_of


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """Gives the case of a name, which is built once."""
    return cache(lambda name: build(tmp_path_factory.mktemp(name), config_of(name)))
