"""The program that a `Child` runs. It watches its parent before it imports anything slow."""

import os
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection


def _exit_with(parent: int) -> None:
    """The connection's closing is no sure sign: a fork of the parent keeps it open."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _serve(connection: Connection) -> None:
    held = connection.recv()()
    held.connection = connection  # for a method that holds a conversation of its own
    while True:
        method, arguments = connection.recv()
        reply: tuple[object, Exception | None]
        try:
            reply = getattr(held, method)(*arguments), None
        except Exception as error:
            ours = type(error).__module__ == "forerun.errors"  # others may not survive pickling
            reply = None, error if ours else RuntimeError(f"{type(error).__name__}: {error}")
        connection.send(reply)


if __name__ == "__main__":
    threading.Thread(target=_exit_with, args=(int(sys.argv[1]),), daemon=True).start()
    with suppress(EOFError, OSError):
        _serve(Connection(int(sys.argv[2])))
    os._exit(0)
