"""The routes of the Messages API."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Response

from forerun.server.generation import Generations
from forerun.server.messages.answer import MessageAnswer
from forerun.server.messages.request import CountTokensRequest, MessagesRequest
from forerun.server.prompts import Prompter
from forerun.server.protocol import ChatRequest
from forerun.server.streaming import Delivery
from forerun.server.wire import JsonResponse


def add_routes(
    router: APIRouter,
    generations: Generations,
    prompter: Prompter,
    model: str,
    check_model: Callable[[str | None], None],
) -> None:
    def translated(request: CountTokensRequest) -> ChatRequest:
        """In this API a model thinks only if it is asked to. One whose template has no switch thinks anyway."""
        chat = request.translated()
        if chat.effort is None and chat.budget is None:
            chat.chat_template_kwargs = prompter.variables_without_thinking | chat.chat_template_kwargs
        return chat

    @router.post("/v1/messages")
    async def messages(request: MessagesRequest) -> Response:
        check_model(request.model)
        omits_thoughts = request.thinking is not None and request.thinking.display == "omitted"
        return Delivery(
            request.stream,
            partial(generations.open, 1),
            lambda: prompter.chat(translated(request)),
            partial(MessageAnswer, model=model, omits_thoughts=omits_thoughts),
        )

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: CountTokensRequest) -> Response:
        check_model(request.model)
        return JsonResponse(
            {"input_tokens": len(await generations.run(lambda: prompter.tokenize(translated(request))))}
        )
