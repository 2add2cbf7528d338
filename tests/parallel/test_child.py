"""Messages that are far larger than a socket holds, to and from a child that is suspended."""

import select
import socket
from types import SimpleNamespace

import psutil
import pytest

from forerun.parallel.child import Child

LARGE = bytes(range(256)) * 20_000


@pytest.fixture
def child():
    socket.setdefaulttimeout(5)  # an application's own, which makes new sockets non-blocking
    try:
        child = Child(SimpleNamespace)
    finally:
        socket.setdefaulttimeout(None)
    yield child
    child.stop()


def test_a_child_that_is_suspended_in_mid_message_holds_up_nothing_and_loses_nothing(child):
    (process,) = [process for process in psutil.Process().children() if "SimpleNamespace" in process.cmdline()]
    process.suspend()
    child.start("__setattr__", "kept", LARGE)
    assert child.backed_up
    process.resume()
    assert child.result() is None

    child.start("__getattribute__", "kept")
    select.select([child._socket], [], [])
    process.suspend()
    while process.status() != psutil.STATUS_STOPPED:
        pass
    assert not child.has_result()
    process.resume()
    assert child.result() == LARGE
