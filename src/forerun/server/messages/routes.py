"""The routes of the Messages API."""

from functools import partial

from fastapi import APIRouter, Request, Response

from forerun.server.auth import scope_of
from forerun.server.messages.answer import MessageAnswer
from forerun.server.messages.request import CountTokensRequest, MessagesRequest
from forerun.server.models.language import LanguageModel
from forerun.server.models.pool import Models
from forerun.server.streaming import Delivery
from forerun.server.wire import JsonResponse


def add_routes(router: APIRouter, models: Models) -> None:
    generations = models.generations

    @router.post("/v1/messages")
    async def messages(request: MessagesRequest, http: Request) -> Response:
        model = await models.hold(request.model, LanguageModel, http)
        return Delivery(
            request.stream,
            partial(generations.open, model, 1),
            lambda: model.prompter.chat(request, request.to_conversation(), scope_of(http)),
            partial(MessageAnswer, model=model.name, request=request),
        )

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: CountTokensRequest, http: Request) -> Response:
        model = await models.hold(request.model, LanguageModel, http)
        tokens = await generations.run(lambda: model.prompter.tokenize_chat(request, request.to_conversation()))
        return JsonResponse({"input_tokens": len(tokens)})
