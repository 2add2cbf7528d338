"""The server's socket, which is claimed before the model loads."""

import errno
import ipaddress
import socket
import sys
from contextlib import suppress

from forerun.errors import InputError

_OTHER_FILES = 4096
"""Idle connections, those that are being refused, and the process's own files."""


def claim_port(host: str, port: int) -> socket.socket:
    """Listen already, since only that keeps another server off the port. Connections wait until the model is in."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host} is not an address of this machine: {error}.") from None
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    claimed = socket.socket(family, kind, protocol)
    try:
        claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        claimed.bind(address)
        claimed.listen()
    except OSError as error:
        claimed.close()
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} on {host} is in use. Stop what uses it, or choose another --port.") from None
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port.") from None
    return claimed


def allow_connections(count: int) -> None:
    """Raise the limit on open files, as far as the system lets a process. The usual 1,024 is less than a full queue."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = count + _OTHER_FILES if hard == resource.RLIM_INFINITY else min(count + _OTHER_FILES, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            with suppress(ValueError):  # macOS has a lower ceiling than the one that it reports
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def url_of(claimed: socket.socket, secure: bool = False) -> str:
    host, port = claimed.getsockname()[:2]
    scheme = "https" if secure else "http"
    return f"{scheme}://[{host}]:{port}" if claimed.family == socket.AF_INET6 else f"{scheme}://{host}:{port}"


def is_loopback(claimed: socket.socket) -> bool:
    return ipaddress.ip_address(claimed.getsockname()[0]).is_loopback
