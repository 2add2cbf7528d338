"""Runs the server until a signal, then drains it."""

import asyncio
import gc
import logging
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import asdict
from types import FrameType

import uvicorn

from forerun.server.app import make_app
from forerun.server.errors import ApiError
from forerun.server.logs import log_settings
from forerun.server.models.kinds import KINDS
from forerun.server.models.pool import Models
from forerun.server.port import allow_connections, is_loopback, url_of
from forerun.server.settings import ModelConfig, ServerConfig

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 3
"""How long clients have to read the error that ends their request."""
_SWITCH_SECONDS = 0.0005
"""A step takes the interpreter's lock hundreds of times, and beside a thread that is busy waits this long each time."""


class Server(uvicorn.Server):
    """A signal closes the port and lets open requests finish. A second one, or the timeout, ends them with an error."""

    def __init__(self, models: Models) -> None:
        app, config = make_app(models), models.server
        self._models = models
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

    async def on_tick(self, counter: int) -> bool:
        self._models.settle()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Draining: open requests have %g seconds to finish.", self._patience)
        loop = asyncio.get_running_loop()
        began = loop.time()
        closing = asyncio.create_task(super().shutdown(sockets))
        while not closing.done() and loop.time() - began < self._patience:
            await asyncio.wait([closing], timeout=0.1)
        self._models.fail_all(ApiError(503, "The server is shutting down. Try again.", code="shutting_down"))
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
        # What is still being sent or read ends as if its client had left. Cancelled, it would log a traceback.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing


def serve(config: ServerConfig, listed: Sequence[ModelConfig], claimed: socket.socket) -> None:
    """Serve on a socket from `claim_port` until SIGTERM or SIGINT."""
    with Models(config, listed, KINDS) as models:
        log_settings("Server", asdict(config) | {"api_keys": len(config.api_keys)})
        server = Server(models)
        _adopt_uvicorn_logs(config.access_log)
        if not config.api_keys and not is_loopback(claimed):
            logger.warning("Anyone who can reach this port can use the model. Set --api-key or FORERUN_API_KEY.")
        allow_connections(models.places() + sum(each.config.engine.max_num_seqs for each in models.slots))
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # A full collection stops every thread while it walks all that the libraries have made.
        with server.capture_signals():  # from before the announcement, on which a supervisor may act at once
            names = ", ".join(slot.name for slot in models.slots)
            logger.info("Serving %s at %s/v1", names, url_of(claimed, config.tls.certfile is not None))
            server.run([claimed])
        logger.info("Stopped.")
    if any(slot.state == "loading" for slot in models.slots):
        os._exit(0)  # Python would wait for the load's pools of threads, and so for the whole of a download.


def _adopt_uvicorn_logs(access_log: bool) -> None:
    """Send them where ours go. An access line has the client, method, path and status, and no part of a body."""
    for name, level in ("uvicorn.error", logging.WARNING), ("uvicorn.access", logging.INFO):
        if access_log or name != "uvicorn.access":
            theirs = logging.getLogger(name)
            theirs.handlers = list(logging.getLogger("forerun").handlers)
            theirs.setLevel(level)
