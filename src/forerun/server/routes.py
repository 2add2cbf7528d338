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
from forerun.server.errors import engine_stopped
from forerun.server.messages import routes as messages
from forerun.server.models.language import LanguageModel
from forerun.server.models.pool import Models
from forerun.server.models.slot import Slot
from forerun.server.responses import routes as responses
from forerun.server.responses.store import ResponseStores
from forerun.server.retrieval import routes as retrieval
from forerun.server.streaming import Delivery
from forerun.server.wire import JsonResponse
from forerun.version import installed_version

_REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is refused, in its protocol's error shape."},
    503: {"description": "The model cannot be loaded, its engine has stopped, or the server is shutting down."},
}


def make_router(models: Models) -> APIRouter:
    router = APIRouter(route_class=BoundedRoute, responses=_REFUSALS)
    generations, started = models.generations, int(time.time())

    def model_card(name: str, slot: Slot) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "forerun",
            "root": slot.config.engine.lora_path or slot.config.engine.model,
            "parent": slot.config.parent,
            "max_model_len": slot.max_model_len,
            "kind": slot.kind and slot.kind.kind,
            "loaded": slot.state == "loaded",
        }

    @router.post("/v1/chat/completions")
    async def chat_completions(request: ChatCompletionRequest, http: Request) -> Response:
        model = await models.hold(request.model, LanguageModel, http)
        return Delivery(
            request.stream,
            partial(generations.open, model, model.prompter.checked_samples(request)),
            lambda: model.prompter.chat(request, request.to_conversation(), scope_of(http)),
            partial(ChatAnswer, model=model.name, tokenizer=model.engine.tokenizer, request=request),
        )

    @router.post("/v1/completions")
    async def completions(request: CompletionRequest, http: Request) -> Response:
        model = await models.hold(request.model, LanguageModel, http)
        return Delivery(
            request.stream,
            partial(generations.open, model, model.prompter.checked_samples(request)),
            partial(model.prompter.completion, request, scope_of(http)),
            partial(CompletionAnswer, model=model.name, tokenizer=model.engine.tokenizer, request=request),
        )

    responses.add_routes(router, models, ResponseStores(len(models.server.api_keys)))
    messages.add_routes(router, models)
    retrieval.add_routes(router, models)

    @router.get("/v1/models")
    async def list_models() -> Response:
        cards = [model_card(name, slot) for slot in models.slots for name in slot.config.names]
        return JsonResponse({"object": "list", "data": cards})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        slot = models.find(name)
        return JsonResponse(model_card(name or slot.name, slot))

    @router.post("/tokenize")
    async def tokenize(request: TokenizeTextRequest | TokenizeChatRequest, http: Request) -> Response:
        def work() -> Response:
            if isinstance(request, TokenizeTextRequest):
                tokens = model.prompter.tokenize_text(request.prompt, request.add_special_tokens)
            else:
                tokens = model.prompter.tokenize_chat(request, request.to_conversation())
            spell = model.engine.tokenizer.backend.id_to_token
            spellings = list(map(spell, tokens)) if request.return_token_strs else None
            counts = {"count": len(tokens), "max_model_len": model.max_model_len}
            return JsonResponse(counts | {"tokens": tokens, "token_strs": spellings})

        model = await models.hold(request.model, LanguageModel, http)
        return await generations.run(work)

    @router.post("/detokenize")
    async def detokenize(request: DetokenizeRequest, http: Request) -> Response:
        model = await models.hold(request.model, LanguageModel, http)
        return await generations.run(lambda: JsonResponse({"prompt": model.prompter.decode(request.tokens)}))

    @router.get("/health")
    async def health() -> Response:
        if (slot := models.permanent) and slot.model and slot.model.failure:  # Any other is loaded again.
            # This route needs no key, so it tells nothing more.
            raise engine_stopped("The server must be restarted. The engine has stopped, and the log has the cause.")
        return Response()

    @router.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": installed_version()})

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(models.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
