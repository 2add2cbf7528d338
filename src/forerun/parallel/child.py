"""An object in a child process that cannot outlive this one.

`multiprocessing` would either fork a process that has threads, or run the user's script again.
"""

import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from forerun.parallel.remote import Lost, Remote

_LENGTH = struct.Struct("!i")  # before each pickle, as the `Connection` at the child's end has it


class Child(Remote):
    """Only `result` waits without a limit, so a child that is suspended in mid-message need hold up nobody."""

    def __init__(self, kind: type, inherited: Sequence[int] = (), environment: Mapping[str, str] | None = None) -> None:
        """Start a Python that holds `kind()` and these file descriptors, without waiting for it."""
        self._socket, theirs = socket.socketpair()  # it has no address, so no other process can write to it
        self._socket.setblocking(False)
        theirs.setblocking(True)  # whatever the application's default timeout
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        name = kind.__name__  # only so that `ps` shows it
        with theirs:
            program = Path(__file__).with_name("child_main.py")
            self._process = subprocess.Popen(
                [sys.executable, "-P", program, str(os.getpid()), str(theirs.fileno()), name],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *inherited],
                env={**os.environ, **(environment or {}), "PYTHONPATH": path},
                process_group=0,  # Ctrl-C is for the parent, which may well go on
            )
        self._unsent, self._unread = bytearray(), bytearray()
        self._ended = False
        self.send(kind)

    def start(self, method: str, *arguments: Any) -> None:
        self.send((method, arguments))

    def send(self, message: Any, seconds: float = 0.0) -> None:
        """Wait this long each time that the child stops reading. What is left goes out during later calls."""
        data = pickle.dumps(message)
        self._unsent += _LENGTH.pack(len(data)) + data
        while self._unsent and self._transfer(seconds):
            pass

    @property
    def backed_up(self) -> bool:
        """Whether part of a message has yet to go out."""
        return bool(self._unsent)

    def result(self) -> Any:
        while not self.has_result(1.0):
            pass
        if not (end := self._message_end()):
            raise Lost(self._fate())
        data, self._unread = self._unread[_LENGTH.size : end], self._unread[end:]
        value, error = pickle.loads(data)
        if error:
            raise error
        return value

    def has_result(self, seconds: float = 0.0) -> bool:
        while not (self._ended or self._message_end()):
            if not self._transfer(seconds):
                return False
        return True

    def stop(self) -> None:
        self._ended = True
        self._process.kill()
        self._process.wait()
        self._socket.close()

    def _fate(self) -> str:
        """What became of a child whose connection has closed."""
        try:
            code = self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if code == -signal.SIGKILL:
            return "was killed (SIGKILL), which often means that memory ran out"
        return f"was ended by the signal {signal.strsignal(-code)!r}" if code < 0 else f"exited with status {code}"

    def _message_end(self) -> int:
        """In what is unread; 0 until a whole message has come."""
        if len(self._unread) < _LENGTH.size:
            return 0
        end: int = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
        return end if end <= len(self._unread) else 0

    def _transfer(self, seconds: float) -> bool:
        """Move some bytes either way, or meet the end. Returns False if that could not be done in this time."""
        if self._ended:
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        events = poll.poll(1000 * seconds)
        try:
            if events and events[0][1] == select.POLLOUT:
                del self._unsent[: self._socket.send(self._unsent)]
            elif events:
                data = self._socket.recv(1 << 16)
                self._unread += data
                self._ended = not data
        except BlockingIOError:
            return False
        except OSError:
            self._ended = True
        return bool(events)
