import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("soak") and "soak" not in item.config.option.markexpr:
        pytest.skip("takes minutes: pytest -m soak -s tests/soak")
