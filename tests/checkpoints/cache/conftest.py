import logging

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, caplog):
    """The folder of an empty cache."""
    caplog.set_level(logging.INFO, "forerun")
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "packed"
