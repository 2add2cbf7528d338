"""Keeps Python's collector of cycles out of a stretch of work."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_pauses = 0
_was_enabled = False


@contextmanager
def no_collection(alone: bool = False) -> Iterator[None]:
    """The switch is the whole process's, so it goes back to what it was when the last thread has left.

    With `alone`, it does not join another thread's pause: two busy engines would hold the collector off for ever.
    """
    global _pauses, _was_enabled
    with _lock:
        joins = not (alone and _pauses)
        if not _pauses:
            _was_enabled = gc.isenabled()
            gc.disable()
        _pauses += joins
    try:
        yield
    finally:
        with _lock:
            _pauses -= joins
            if joins and not _pauses and _was_enabled:
                gc.enable()


def _after_fork() -> None:
    """The threads that were in a pause are not in the child."""
    global _lock, _pauses
    if _pauses and _was_enabled:
        gc.enable()
    _lock, _pauses = threading.Lock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
