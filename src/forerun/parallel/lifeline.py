"""Notices that another machine has vanished, which closes no connection.

It is an idle TCP connection with keepalive. The other machine's kernel answers the probes, so a process there that is
busy or even suspended is never taken for dead.
"""

import select
import socket

SILENCE = 8  # seconds, with a probe in each


def listen(address: str) -> socket.socket:
    """On a free port of this address alone. For a lifeline it need only be kept open: nothing is accepted or read."""
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


class Lifeline:
    def __init__(self, address: str, port: int, silence: int = SILENCE) -> None:
        self._socket = socket.create_connection((address, port), timeout=silence)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        idle = getattr(socket, "TCP_KEEPIDLE", None) or vars(socket)["TCP_KEEPALIVE"]  # the name on macOS
        for option, value in (idle, 1), (socket.TCP_KEEPINTVL, 1), (socket.TCP_KEEPCNT, silence - 1):
            self._socket.setsockopt(socket.IPPROTO_TCP, option, value)
        self._events = select.poll()
        self._events.register(self._socket, select.POLLIN)

    def is_cut(self) -> bool:
        """The listener has closed, or its machine has been silent for too long."""
        return bool(self._events.poll(0))

    def close(self) -> None:
        self._socket.close()
