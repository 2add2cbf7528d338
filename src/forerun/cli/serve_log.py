"""The log of `forerun serve`: lines with times, progress while the model loads, and the settings in force."""

import json
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import psutil

from forerun.cli.terminal import printable
from forerun.paging.layout import PAGE_SLOTS
from forerun.server.settings import ServerConfig

if TYPE_CHECKING:
    from forerun.engine import Engine

logger = logging.getLogger("forerun.server")

_PROGRESS_SECONDS = 5.0
_LONGEST_VALUE = 200  # a chat template may be given as its text


class _Formatter(logging.Formatter):
    default_msec_format = "%s.%03d"

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_with_times() -> None:
    """In place of the terminal's notices, which `prepare_terminal` takes away again in any case."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("forerun").handlers = [handler]


@contextmanager
def loading_progress(model: str) -> Iterator[None]:
    """A line every few seconds, whether the time goes to the download, the weights or the timing of passes."""
    began, done = time.monotonic(), threading.Event()

    def so_far() -> str:
        return f"{time.monotonic() - began:.1f} s, with {psutil.Process().memory_info().rss / 1e9:.2f} GB in memory"

    def report() -> None:
        while not done.wait(_PROGRESS_SECONDS):
            logger.info("Still loading after %s.", so_far())

    logger.info("Loading %s.", model)
    reporter = threading.Thread(target=report, name="forerun-progress", daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
    logger.info("Loaded in %s.", so_far())


def log_settings(engine: "Engine", server: ServerConfig) -> None:
    """Every setting, given or not, and what the engine made of those that it chooses. Keys are only counted."""
    info = engine.info
    logger.info("Engine settings: %s.", _listed(engine.config.without_secrets()))
    logger.info("Server settings: %s.", _listed(asdict(server) | {"api_keys": len(server.api_keys)}))
    logger.info(
        "The %s back end holds %.2f GB of weights and a cache of %s tokens, which takes up to %s. "
        "The context is %s tokens. Drafters: %s.",
        info.backend,
        (info.weight_bytes + info.draft_weight_bytes) / 1e9,
        f"{info.pages * PAGE_SLOTS:,}",
        f"{info.cache_bytes / 1e9:.2f} GB ({info.cache_bytes:,} bytes)",
        f"{info.max_model_len:,}",
        ", ".join(info.drafters) or "none",
    )


def _listed(settings: Mapping[str, Any]) -> str:
    spelled = {name: json.dumps(value, ensure_ascii=False, default=str) for name, value in settings.items()}
    return " ".join(f"{name}={text[:_LONGEST_VALUE]}" for name, text in spelled.items())
