"""Puts the web application together around an engine."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.chat.template import ChatTemplate
from forerun.server.auth import RequireApiKey
from forerun.server.errors import install_error_handlers
from forerun.server.generation import Generations
from forerun.server.hosts import RefuseForeignPages
from forerun.server.metrics import CountRequests, Metrics
from forerun.server.prompts import Prompter
from forerun.server.routes import make_router
from forerun.server.settings import ServerConfig

if TYPE_CHECKING:
    from forerun.engine import Engine

logger = logging.getLogger(__name__)


def make_app(engine: Engine, config: ServerConfig) -> FastAPI:
    """The application. Its open requests are at `app.state.generations`."""
    defaults = config.sampling_defaults(engine.generation_config)
    prompter = Prompter(engine, config, defaults)
    if in_force := {**defaults.recommended, **defaults.stated}:
        logger.info("Sampling defaults: %s.", ", ".join(f"{name} {value}" for name, value in in_force.items()))
    _log_formats(prompter.template)
    metrics = Metrics(engine, config.model_names[0])
    # No documentation pages: they load their scripts from the internet.
    app = FastAPI(title="Forerun", docs_url=None, redoc_url=None)
    app.state.generations = Generations(engine, metrics, config.max_queued_requests)
    app.include_router(make_router(app.state.generations, prompter, config))
    install_error_handlers(app)
    if config.api_keys:
        app.add_middleware(RequireApiKey, keys=config.api_keys)
    if config.cors.allow_origins:  # outside the key's check, since a browser asks first without a key
        app.add_middleware(CORSMiddleware, **vars(config.cors))
    if config.checks_hosts:
        app.add_middleware(RefuseForeignPages, hosts=config.allowed_hosts, origins=config.cors.allow_origins)
    app.add_middleware(CountRequests, metrics=metrics)
    if config.root_path:
        app.add_middleware(_RootPath, path=config.root_path)
    return app


def _log_formats(template: ChatTemplate) -> None:
    logger.info("Tool calls are read in the format %s.", template.call_format.name)
    if not template.thought_style.known:
        logger.info("The chat template shows no reasoning, so reasoning_effort and thinking will not make any.")


class _RootPath:
    """Unlike uvicorn's setting of that name, it also suits a proxy that leaves the prefix on."""

    def __init__(self, app: ASGIApp, path: str) -> None:
        self._app = app
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app({**scope, "root_path": self._path}, receive, send)
