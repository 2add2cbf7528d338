"""Runs the server until a signal, then drains it."""

from __future__ import annotations

import asyncio
import gc
import logging
import socket
import sys
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from forerun.server.app import make_app
from forerun.server.errors import ApiError
from forerun.server.port import allow_connections, is_loopback, url_of
from forerun.server.settings import ServerConfig

if TYPE_CHECKING:
    from forerun.engine import Engine

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 3
"""How long clients have to read the error that ends their request."""
_SWITCH_SECONDS = 0.0005
"""A step takes the interpreter's lock hundreds of times, and beside a thread that is busy waits this long each time."""


class Server(uvicorn.Server):
    """A signal closes the port and lets open requests finish. A second one, or the timeout, ends them with an error."""

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        app = make_app(engine, config)
        self._generations = app.state.generations
        self._patience = config.shutdown_timeout
        tls = {f"ssl_{name}": value for name, value in vars(config.tls).items()}
        super().__init__(
            uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=config.access_log, **tls)
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Unlike uvicorn's, it does not raise the signal again afterwards: a drained server exits with status 0.
        if self.should_exit:
            self._patience = 0.0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Draining: open requests have %g seconds to finish.", self._patience)
        loop = asyncio.get_running_loop()
        began = loop.time()
        closing = asyncio.create_task(super().shutdown(sockets))
        while not closing.done() and loop.time() - began < self._patience:
            await asyncio.wait([closing], timeout=0.1)
        self._generations.fail_all(ApiError(503, "The server is shutting down. Try again.", code="shutting_down"))
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
        # What is still being sent or read ends as if its client had left. Cancelled, it would log a traceback.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing


def serve(engine: Engine, config: ServerConfig, claimed: socket.socket) -> None:
    """Serve on a socket from `claim_port` until SIGTERM or SIGINT."""
    server = Server(engine, config)
    _adopt_uvicorn_logs(config.access_log)
    if not config.api_keys and not is_loopback(claimed):
        logger.warning("Anyone who can reach this port can use the model. Set --api-key or FORERUN_API_KEY.")
    allow_connections(engine.config.max_num_seqs + config.max_queued_requests)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # A full collection stops every thread while it walks all that the libraries and the models have made.
    with server.capture_signals():  # from before the announcement, on which a supervisor may act at once
        logger.info("Serving %s at %s/v1", config.model_names[0], url_of(claimed, config.tls.certfile is not None))
        server.run([claimed])
    logger.info("Stopped.")


def _adopt_uvicorn_logs(access_log: bool) -> None:
    """Send them where ours go. An access line has the client, method, path and status, and no part of a body."""
    for name, level in ("uvicorn.error", logging.WARNING), ("uvicorn.access", logging.INFO):
        if access_log or name != "uvicorn.access":
            theirs = logging.getLogger(name)
            theirs.handlers = list(logging.getLogger("forerun").handlers)
            theirs.setLevel(level)
