"""Turns a request into what the engine takes. It renders and tokenizes, so it runs off the event loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from forerun.chat.conversation import Conversation
from forerun.chat.readers import AnswerReader
from forerun.chat.template import ChatTemplate
from forerun.chat.turn import next_turn
from forerun.config import SamplingParams
from forerun.server import protocol
from forerun.server.errors import ApiError
from forerun.server.limits import MAX_PREDICTION_BYTES, parse_json
from forerun.server.protocol import (
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Sampling,
    Tool,
    text_of,
    unsupported,
)
from forerun.server.settings import ServerConfig
from forerun.text.tokenizer import Tokenizer

_COMPLETION_MAX_TOKENS = 16

Json = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """Prompts that share their settings. Choice i is sample i % n of prompt i // n."""

    prompts: list[list[int]]
    params: SamplingParams
    echoes: list[str] | None = None
    """The prompts' texts, if the answers begin with them."""
    new_reader: Callable[[], AnswerReader] = AnswerReader


class Prompter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        generation_config: Json,
        config: ServerConfig,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._variables = config.default_chat_template_kwargs
        self.defaults = config.sampling_defaults(generation_config)
        self._template = ChatTemplate(tokenizer, reads_calls=True, tool_format=config.tool_format)

    def completion(self, request: CompletionRequest) -> Job:
        prompt_logprobs = request.logprobs if request.echo else None
        if request.max_tokens == 0 and prompt_logprobs is None:
            if not request.echo:
                raise ApiError(400, "max_tokens must be at least 1, unless echo is true.", param="max_tokens")
            prompt_logprobs = 0  # The engine takes a request that writes nothing only as one that scores its prompt.
        params = self._params(
            request,
            {"max_tokens": _COMPLETION_MAX_TOKENS},
            logprobs=request.logprobs,
            prompt_logprobs=prompt_logprobs,
            json_schema=_answer_schema(request),
        )
        given = request.prompts
        encode = partial(self._tokenizer.encode, add_special_tokens=request.add_special_tokens)
        prompts = [encode(prompt) if isinstance(prompt, str) else prompt for prompt in given]
        if not request.echo:
            return Job(prompts, params)
        return Job(prompts, params, [each if isinstance(each, str) else self.decode(each) for each in given])

    def chat(self, request: ChatRequest) -> Job:
        if request.echo:
            raise unsupported("echo")
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        tools = _offered_tools(request)
        turn = next_turn(
            self._template,
            self._conversation(request, tools),
            must_call=request.tool_choice != "auto",
            many_calls=request.parallel_tool_calls and not isinstance(request.tool_choice, Tool),
            schema=_answer_schema(request),
        )
        params = self._params(
            request,
            {"max_tokens": None},
            max_tokens=request.max_completion_tokens,
            logprobs=request.top_logprobs if request.logprobs else None,
            json_schema=turn.schema,
        )
        return Job([turn.prompt.tokens(request.add_special_tokens)], params, new_reader=turn.new_reader)

    def encode_chat(self, request: protocol.Conversation, tools: Sequence[Tool]) -> list[int]:
        return self._template.render(self._conversation(request, tools)).tokens(request.add_special_tokens)

    def decode(self, tokens: list[int]) -> str:
        for token in tokens:
            if not 0 <= token < self._vocab_size:
                raise ApiError(400, f"Token id {token} is outside the vocabulary, 0 to {self._vocab_size - 1:,}.")
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def _conversation(self, request: protocol.Conversation, tools: Sequence[Tool]) -> Conversation:
        opens_turn = request.add_generation_prompt
        return Conversation.read(
            [message.model_dump(exclude_none=True) for message in request.messages],
            [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools],
            add_generation_prompt=not request.continue_final_message if opens_turn is None else opens_turn,
            continue_final_message=request.continue_final_message,
            variables=self._variables | request.chat_template_kwargs,
        )

    def _params(self, request: GenerationRequest, fallbacks: Json, **others: Any) -> SamplingParams:
        if request.best_of not in (None, request.n):
            raise unsupported("best_of")
        given = request.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        given |= {name: value for name, value in others.items() if value is not None}
        if request.logit_bias:
            try:
                given["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
            except ValueError:
                raise ApiError(400, "The keys of logit_bias must be token ids.", param="logit_bias") from None
        if request.prediction is not None:
            given["prediction"] = text_of(request.prediction.content, separator="")
            samples = request.n * (len(request.prompts) if isinstance(request, CompletionRequest) else 1)
            if (size := len(given["prediction"].encode()) * samples) > MAX_PREDICTION_BYTES:
                message = f"prediction times samples is {size:,} bytes, and the limit is {MAX_PREDICTION_BYTES:,}."
                raise ApiError(400, f"{message} Shorten it, or ask for fewer samples.", param="prediction")
        if "json_schema" in given and (request.ignore_eos or request.min_tokens):
            raise ApiError(400, "Structured output ends where its JSON does. Leave out ignore_eos and min_tokens.")
        return SamplingParams(**fallbacks | self.defaults | given)


def _offered_tools(request: ChatRequest) -> list[Tool]:
    """The tools that the model may call."""
    choice = request.tool_choice
    if isinstance(choice, Tool):
        named = [tool for tool in request.tools if tool.function.name == choice.function.name]
        if not named:
            raise ApiError(
                400, f"tool_choice names {choice.function.name}, which is not in tools.", param="tool_choice"
            )
        return named[:1]
    if choice == "required" and not request.tools:
        raise ApiError(400, 'tool_choice "required" needs at least one tool in tools.', param="tool_choice")
    return [] if choice == "none" else request.tools


def _answer_schema(request: GenerationRequest) -> Json | None:
    """The schema that the answer must fit, in whichever of OpenAI's and vLLM's ways it was given."""
    form, structured = request.response_format, request.structured_outputs
    ways = [
        form.json_schema.definition if form and form.type == "json_schema" and form.json_schema else None,
        {"type": "object"} if form and form.type == "json_object" else None,
        request.guided_json,
        structured.definition if structured else None,
        {"type": "object"} if structured and structured.json_object else None,
    ]
    schemas = [schema for schema in ways if schema is not None]
    if not schemas:
        return None
    if len(schemas) > 1:
        raise ApiError(400, "Give only one of response_format, guided_json and structured_outputs.")
    schema = parse_json(schemas[0], "The schema") if isinstance(schemas[0], str) else schemas[0]
    if not isinstance(schema, dict):
        raise ApiError(400, "The schema must be a JSON object.")
    return schema
