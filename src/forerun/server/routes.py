"""The HTTP routes."""

import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from forerun.server.answers import ChatAnswer, CompletionAnswer
from forerun.server.auth import scope_of
from forerun.server.bodies import BoundedRoute
from forerun.server.completions import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeTextRequest,
)
from forerun.server.errors import ApiError, engine_stopped
from forerun.server.generation import Generations
from forerun.server.messages import routes as messages
from forerun.server.prompts import Prompter
from forerun.server.responses import routes as responses
from forerun.server.responses.store import ResponseStores
from forerun.server.settings import ServerConfig
from forerun.server.streaming import Delivery
from forerun.server.wire import JsonResponse
from forerun.version import installed_version

_REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is refused, in its protocol's error shape."},
    503: {"description": "The engine has stopped, or the server is shutting down."},
}


def make_router(generations: Generations, prompter: Prompter, config: ServerConfig) -> APIRouter:
    router = APIRouter(route_class=BoundedRoute, responses=_REFUSALS)
    engine, tokenizer = generations.engine, generations.engine.tokenizer
    names, started = config.model_names, int(time.time())

    def check_model(name: str | None) -> None:
        if name and name not in names:
            message = f"This server has the model {names[0]!r}, and none called {name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    def model_card(name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": started, "owned_by": "forerun"}
        return card | {"root": engine.config.model, "max_model_len": engine.info.max_model_len}

    @router.post("/v1/chat/completions")
    async def chat_completions(request: ChatCompletionRequest, http: Request) -> Response:
        check_model(request.model)
        return Delivery(
            request.stream,
            partial(generations.open, prompter.checked_samples(request)),
            lambda: prompter.chat(request, request.to_conversation(), scope_of(http)),
            partial(ChatAnswer, model=names[0], tokenizer=tokenizer, request=request),
        )

    @router.post("/v1/completions")
    async def completions(request: CompletionRequest, http: Request) -> Response:
        check_model(request.model)
        return Delivery(
            request.stream,
            partial(generations.open, prompter.checked_samples(request)),
            partial(prompter.completion, request, scope_of(http)),
            partial(CompletionAnswer, model=names[0], tokenizer=tokenizer, request=request),
        )

    responses.add_routes(router, generations, prompter, ResponseStores(len(config.api_keys)), names[0], check_model)
    messages.add_routes(router, generations, prompter, names[0], check_model)

    @router.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [model_card(name) for name in names]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name)
        return JsonResponse(model_card(name or names[0]))

    @router.post("/tokenize")
    async def tokenize(request: TokenizeTextRequest | TokenizeChatRequest) -> Response:
        def work() -> Response:
            if isinstance(request, TokenizeTextRequest):
                tokens = prompter.tokenize_text(request.prompt, request.add_special_tokens)
            else:
                tokens = prompter.tokenize_chat(request, request.to_conversation())
            spellings = list(map(tokenizer.backend.id_to_token, tokens)) if request.return_token_strs else None
            counts = {"count": len(tokens), "max_model_len": engine.info.max_model_len}
            return JsonResponse(counts | {"tokens": tokens, "token_strs": spellings})

        check_model(request.model)
        return await generations.run(work)

    @router.post("/detokenize")
    async def detokenize(request: DetokenizeRequest) -> Response:
        check_model(request.model)
        return await generations.run(lambda: JsonResponse({"prompt": prompter.decode(request.tokens)}))

    @router.get("/health")
    async def health() -> Response:
        if engine.failure is not None:
            # This route needs no key, so it tells nothing more.
            raise engine_stopped("The engine has stopped, and the log has the cause.")
        return Response()

    @router.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": installed_version()})

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generations.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
