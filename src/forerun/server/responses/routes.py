"""The routes of the Responses API."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from forerun.server.auth import scope_of
from forerun.server.dialects import unsupported
from forerun.server.generation import Generations
from forerun.server.prompts import Prompter
from forerun.server.responses.answer import ResponseAnswer
from forerun.server.responses.request import ResponsesRequest
from forerun.server.responses.store import ResponseStores
from forerun.server.streaming import Delivery
from forerun.server.wire import JsonResponse


def add_routes(
    router: APIRouter,
    generations: Generations,
    prompter: Prompter,
    stores: ResponseStores,
    model: str,
    check_model: Callable[[str | None], None],
) -> None:
    @router.post("/v1/responses")
    async def responses(request: ResponsesRequest, http: Request) -> Response:
        check_model(request.model)
        store = stores.of(scope_of(http))
        exchange = await generations.run(partial(request.exchange, store))
        return Delivery(
            request.stream,
            partial(generations.open, 1),
            partial(prompter.chat, request, exchange.conversation, scope_of(http)),
            partial(ResponseAnswer, model=model, exchange=exchange, store=store),
        )

    @router.post("/v1/responses/input_tokens")
    async def input_tokens(request: ResponsesRequest, http: Request) -> Response:
        check_model(request.model)
        store = stores.of(scope_of(http))
        tokens = await generations.run(lambda: prompter.tokenize_chat(request, request.exchange(store).conversation))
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
