import io
import sys
from dataclasses import dataclass

import pytest

from forerun.cli import main


@dataclass
class Ended:
    status: int
    out: str
    err: str


@pytest.fixture
def forerun(capsys, monkeypatch):
    """Runs the command in this process."""
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return Ended(exit.value.code, *capsys.readouterr())

    return run
