"""Lines of the server's log: progress while a model loads, and the settings in force."""

import json
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil

logger = logging.getLogger("forerun.server")

_PROGRESS_SECONDS = 5.0
_LONGEST_VALUE = 200  # a chat template may be given as its text


@contextmanager
def loading_progress(model: str) -> Iterator[None]:
    """A line every few seconds, whether the time goes to the download, the weights or the timing of passes."""
    began, done = time.monotonic(), threading.Event()

    def so_far() -> str:
        return f"{time.monotonic() - began:.1f} s, with {memory_in_use()}"

    def report() -> None:
        while not done.wait(_PROGRESS_SECONDS):
            logger.info("Still loading %s after %s.", model, so_far())

    logger.info("Loading %s.", model)
    reporter = threading.Thread(target=report, name="forerun-progress", daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
    logger.info("Loaded %s in %s.", model, so_far())


def memory_in_use() -> str:
    return f"{psutil.Process().memory_info().rss / 1e9:.2f} GB in memory"


def log_settings(owner: str, settings: Mapping[str, Any]) -> None:
    spelled = {name: json.dumps(value, ensure_ascii=False, default=str) for name, value in settings.items()}
    listed = " ".join(f"{name}={text[:_LONGEST_VALUE]}" for name, text in spelled.items())
    logger.info("%s settings: %s.", owner, listed)
