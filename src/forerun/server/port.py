"""The server's socket, which is claimed before the model loads."""

import errno
import ipaddress
import socket

from forerun.errors import InputError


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


def url_of(claimed: socket.socket) -> str:
    host, port = claimed.getsockname()[:2]
    return f"http://[{host}]:{port}" if claimed.family == socket.AF_INET6 else f"http://{host}:{port}"


def is_loopback(claimed: socket.socket) -> bool:
    return ipaddress.ip_address(claimed.getsockname()[0]).is_loopback
