"""The routes that generate, without HTTP: for the rows of a file in OpenAI's Batch format."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING

from forerun.chat.defaults import SamplingDefaults
from forerun.config.scope import NO_SCOPE
from forerun.server.answers import Answer, ChatAnswer, CompletionAnswer
from forerun.server.bodies import parse_json, validated
from forerun.server.completions import ChatCompletionRequest, CompletionRequest
from forerun.server.errors import ApiError
from forerun.server.job import Job
from forerun.server.prompts import Prompter
from forerun.server.protocol import Json
from forerun.server.responses.answer import ResponseAnswer
from forerun.server.responses.request import ResponsesRequest
from forerun.server.responses.store import ResponseStore
from forerun.server.settings import ModelConfig

if TYPE_CHECKING:
    from forerun.engine import Engine

_BODIES: dict[str, type[ChatCompletionRequest | CompletionRequest | ResponsesRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
}


class Offline:
    """It answers for whatever model a body names. `think_first` is the field of `TurnOptions`, for every chat."""

    def __init__(self, engine: "Engine", defaults: SamplingDefaults, think_first: bool | None = None) -> None:
        self._model, self._tokenizer = engine.config.model, engine.tokenizer
        config = ModelConfig(names=(self._model,), engine=engine.config, one_user_per_key=True)
        self._prompter = Prompter(engine, config, defaults, think_first)
        self._store = ResponseStore()

    def prepare(self, url: str, given: Json) -> tuple[Job, Answer]:
        """What to run, and the answer that gathers its updates. `api_error` translates what it raises."""
        body = validated(_BODIES[url], parse_json(json.dumps(given)))  # with the limits on a body's JSON
        if body.stream:
            raise ApiError(400, "A batch cannot stream. Leave out stream.", param="stream")
        self._prompter.checked_samples(body)
        match body:
            case CompletionRequest():
                job = self._prompter.completion(body, NO_SCOPE)
                return job, CompletionAnswer(job, self._model, self._tokenizer, body)
            case ChatCompletionRequest():
                job = self._prompter.chat(body, body.to_conversation(), NO_SCOPE)
                return job, ChatAnswer(job, self._model, self._tokenizer, body)
            case ResponsesRequest():
                exchange = replace(body.exchange(self._store), history=None)  # no later row can know the answer's id
                job = self._prompter.chat(body, exchange.conversation, NO_SCOPE)
                return job, ResponseAnswer(job, self._model, exchange, self._store)
