import os
import subprocess
import sys
from pathlib import Path

import pytest

from forerun.errors import ModelError


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (ModelError("No [bold]model\x1b[2J."), 1, "Error: No [bold]model\\x1b[2J.\n"),
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
        (PermissionError(13, "Permission denied", "cache"), 1, "Error: cache: Permission denied.\n"),
    ],
)
def test_a_failure_is_one_line_of_plain_text(forerun, monkeypatch, error, status, message):
    def fail(config, **_):
        raise error

    monkeypatch.setattr("forerun.llm.Engine", fail)
    ended = forerun("generate", "m", "hi")
    assert (ended.status, ended.err) == (status, message)


def write_to(output):
    script = "from forerun.cli import app, main; app.command('say')(lambda: print('text')); main(['say'])"
    ended = subprocess.run([sys.executable, "-c", script], stdout=output, stderr=subprocess.PIPE, text=True)
    return ended.returncode, ended.stderr.splitlines()


def test_a_closed_pipe_ends_with_one_line():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert write_to(pipe) == (141, ["Stopped, because the reader of the output closed it."])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_ends_with_one_line():
    with open("/dev/full", "wb") as full:
        status, [message] = write_to(full)
    assert status == 1
    assert "disk is full" in message
