"""The routes of the Messages API."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from forerun.server.auth import scope_of
from forerun.server.generation import Generations
from forerun.server.messages.answer import MessageAnswer
from forerun.server.messages.request import CountTokensRequest, MessagesRequest
from forerun.server.prompts import Prompter
from forerun.server.streaming import Delivery
from forerun.server.wire import JsonResponse


def add_routes(
    router: APIRouter,
    generations: Generations,
    prompter: Prompter,
    model: str,
    check_model: Callable[[str | None], None],
) -> None:
    @router.post("/v1/messages")
    async def messages(request: MessagesRequest, http: Request) -> Response:
        check_model(request.model)
        return Delivery(
            request.stream,
            partial(generations.open, 1),
            lambda: prompter.chat(request, request.to_conversation(), scope_of(http)),
            partial(MessageAnswer, model=model, request=request),
        )

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: CountTokensRequest) -> Response:
        check_model(request.model)
        tokens = await generations.run(lambda: prompter.tokenize_chat(request, request.to_conversation()))
        return JsonResponse({"input_tokens": len(tokens)})
