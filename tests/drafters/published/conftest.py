from functools import cache

import pytest

from tests.drafters.published.cases import Case


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """Gives the case of a name, which must not be changed."""
    return cache(lambda name: Case(tmp_path_factory.mktemp(name), name))
