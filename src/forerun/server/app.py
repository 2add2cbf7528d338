"""Puts the web application together around the models."""

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.server.auth import RequireApiKey
from forerun.server.errors import install_error_handlers
from forerun.server.hosts import RefuseForeignPages
from forerun.server.metrics import CountRequests
from forerun.server.models.pool import Models, ReleaseModels
from forerun.server.page import add_page
from forerun.server.routes import make_router


def make_app(models: Models) -> FastAPI:
    config = models.server
    # No documentation pages: they load their scripts from the internet.
    app = FastAPI(title="Forerun", docs_url=None, redoc_url=None)
    app.state.generations = models.generations
    app.include_router(make_router(models))
    add_page(app)
    install_error_handlers(app)
    app.add_middleware(ReleaseModels)
    if config.api_keys:
        app.add_middleware(RequireApiKey, keys=config.api_keys)
    if config.cors.allow_origins:  # outside the key's check, since a browser asks first without a key
        app.add_middleware(CORSMiddleware, **vars(config.cors))
    if config.checks_hosts:
        app.add_middleware(RefuseForeignPages, hosts=config.allowed_hosts, origins=config.cors.allow_origins)
    app.add_middleware(CountRequests, metrics=models.metrics)
    if config.root_path:
        app.add_middleware(_RootPath, path=config.root_path)
    return app


class _RootPath:
    """Unlike uvicorn's setting of that name, it also suits a proxy that leaves the prefix on."""

    def __init__(self, app: ASGIApp, path: str) -> None:
        self._app = app
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app({**scope, "root_path": self._path}, receive, send)
