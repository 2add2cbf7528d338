"""The routes of the Responses API."""

from functools import partial

from fastapi import APIRouter, Request, Response

from forerun.server.auth import scope_of
from forerun.server.dialects import unsupported
from forerun.server.models.language import LanguageModel
from forerun.server.models.pool import Models
from forerun.server.responses.answer import ResponseAnswer
from forerun.server.responses.request import ResponsesRequest
from forerun.server.responses.store import ResponseStores
from forerun.server.streaming import Delivery
from forerun.server.wire import JsonResponse


def add_routes(router: APIRouter, models: Models, stores: ResponseStores) -> None:
    generations = models.generations

    @router.post("/v1/responses")
    async def responses(request: ResponsesRequest, http: Request) -> Response:
        model = await models.hold(request.model, LanguageModel, http)
        store = stores.of(scope_of(http))
        exchange = await generations.run(partial(request.exchange, store))
        return Delivery(
            request.stream,
            partial(generations.open, model, 1),
            partial(model.prompter.chat, request, exchange.conversation, scope_of(http)),
            partial(ResponseAnswer, model=model.name, exchange=exchange, store=store),
        )

    @router.post("/v1/responses/input_tokens")
    async def input_tokens(request: ResponsesRequest, http: Request) -> Response:
        model = await models.hold(request.model, LanguageModel, http)
        store = stores.of(scope_of(http))
        tokens = await generations.run(
            lambda: model.prompter.tokenize_chat(request, request.exchange(store).conversation)
        )
        return JsonResponse({"object": "response.input_tokens", "input_tokens": len(tokens)})

    @router.get("/v1/responses/{identity}")
    async def stored_response(identity: str, http: Request, stream: str = "false") -> Response:
        if stream != "false":
            raise unsupported("stream")
        return Response(stores.of(scope_of(http)).get(identity).response, media_type="application/json")

    @router.delete("/v1/responses/{identity}")
    async def delete_response(identity: str, http: Request) -> Response:
        stores.of(scope_of(http)).delete(identity)
        return JsonResponse({"id": identity, "object": "response", "deleted": True})
