"""The routes of the Responses API."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Response

from forerun.server.dialects import unsupported
from forerun.server.generation import Generations
from forerun.server.prompts import Prompter
from forerun.server.responses.answer import ResponseAnswer
from forerun.server.responses.request import ResponsesRequest
from forerun.server.responses.store import ResponseStore
from forerun.server.streaming import Delivery
from forerun.server.wire import JsonResponse


def add_routes(
    router: APIRouter,
    generations: Generations,
    prompter: Prompter,
    model: str,
    check_model: Callable[[str | None], None],
) -> None:
    store = ResponseStore()

    @router.post("/v1/responses")
    async def responses(request: ResponsesRequest) -> Response:
        check_model(request.model)
        exchange = await generations.run(partial(request.translated, store))
        return Delivery(
            request.stream,
            partial(generations.open, 1),
            partial(prompter.chat, exchange.chat),
            partial(ResponseAnswer, model=model, exchange=exchange, store=store),
        )

    @router.post("/v1/responses/input_tokens")
    async def input_tokens(request: ResponsesRequest) -> Response:
        check_model(request.model)
        tokens = await generations.run(lambda: prompter.tokenize(request.translated(store).chat))
        return JsonResponse({"object": "response.input_tokens", "input_tokens": len(tokens)})

    @router.get("/v1/responses/{identity}")
    async def stored_response(identity: str, stream: str = "false") -> Response:
        if stream != "false":
            raise unsupported("stream")
        return Response(store.get(identity).response, media_type="application/json")

    @router.delete("/v1/responses/{identity}")
    async def delete_response(identity: str) -> Response:
        store.delete(identity)
        return JsonResponse({"id": identity, "object": "response", "deleted": True})
