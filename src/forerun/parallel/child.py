"""An object in a child process that cannot outlive this one.

`multiprocessing` would either fork a process that has threads, or run the user's script again.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from forerun.parallel.remote import Lost, Remote


class Child(Remote):
    def __init__(self, kind: type, inherited: Sequence[int] = ()) -> None:
        """Start a Python that holds `kind()` and these file descriptors, without waiting for it."""
        ours, theirs = socket.socketpair()
        name = kind.__name__  # only so that `ps` shows it
        with theirs:
            program = Path(__file__).with_name("child_main.py")
            self._process = subprocess.Popen(
                [sys.executable, "-P", program, str(os.getpid()), str(theirs.fileno()), name],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *inherited],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,  # Ctrl-C is for the parent, which may well go on
            )
        self.connection = Connection(ours.detach())
        """A socket pair has no address, so no other process can write to it."""
        self._send(kind)

    def start(self, method: str, *arguments: Any) -> None:
        self._send((method, arguments))

    def result(self) -> Any:
        try:
            value, error = self.connection.recv()
        except (EOFError, OSError):
            raise Lost(self.fate()) from None
        if error:
            raise error
        return value

    def has_result(self, seconds: float = 0.0) -> bool:
        return self.connection.poll(seconds)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()

    def fate(self) -> str:
        """What became of a child whose connection has closed."""
        try:
            code = self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if code == -signal.SIGKILL:
            return "was killed (SIGKILL), which often means that memory ran out"
        return f"was ended by the signal {signal.strsignal(-code)!r}" if code < 0 else f"exited with status {code}"

    def _send(self, message: Any) -> None:
        with suppress(OSError):  # `result` will tell
            self.connection.send(message)
