"""Turns a request into what the engine takes. It renders and tokenizes, so it runs off the event loop."""

import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from forerun.chat import request as chat
from forerun.chat.answer import AnswerReader
from forerun.chat.conversation import Conversation
from forerun.chat.template import ChatTemplate, Prompt
from forerun.chat.turn import Turn, next_turn
from forerun.config import SamplingParams
from forerun.config.foreign import GUIDED
from forerun.errors import InputError, PromptTooLongError
from forerun.framing import Framing
from forerun.sampling.grammar import MAX_SCHEMA_BYTES, measure_schema
from forerun.server import limits, protocol
from forerun.server.bodies import parse_json
from forerun.server.dialects import unsupported
from forerun.server.errors import ApiError
from forerun.server.protocol import (
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Sampling,
    TokenizeChatRequest,
    TokenizeTextRequest,
    Tool,
    text_of,
)
from forerun.server.settings import ServerConfig

if TYPE_CHECKING:
    from forerun.engine import Engine

logger = logging.getLogger(__name__)

_COMPLETION_MAX_TOKENS = 16
_PIECE = 4096  # characters
_ALWAYS_COUNTED = 16_384  # tokens
_FOR_THE_TEMPLATE = {"messages", "tools", "chat_template_kwargs"}

Json = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """Prompts that share their settings. Choice i is sample i % n of prompt i // n."""

    prompts: list[list[int]]
    params: SamplingParams
    echoes: list[str] | None = None
    """The prompts' texts, if the answers begin with them."""
    new_reader: Callable[[], AnswerReader] | None = None
    """A chat has one."""
    framing: Framing | None = None
    compiled: Sequence[object] = ()
    """The grammars of the framing. While they are held, the engine need not compile them again."""


class Prompter:
    def __init__(self, engine: "Engine", config: ServerConfig) -> None:
        self._tokenizer = engine.tokenizer
        self._limits = engine.limits
        self._preparer = engine.preparer
        self._most_bytes = max(limits.MAX_PROMPT_BYTES, limits.PROMPT_BYTES_PER_TOKEN * engine.limits.context)
        self._variables = config.default_chat_template_kwargs
        self.defaults = config.sampling_defaults(engine.generation_config)
        self.template = ChatTemplate.configured(
            engine.tokenizer,
            engine.config,
            tool_format=config.tool_format,
            reasoning_parser=config.reasoning_parser,
        )

    @property
    def variables_without_thinking(self) -> Json:
        """What turns off the template's reasoning, unless the server's own defaults speak of that."""
        off = self.template.thought_style.variables("none")
        return {} if off.keys() & self._variables.keys() else off

    def completion(self, request: CompletionRequest) -> Job:
        prompt_logprobs = request.logprobs if request.echo else None
        if request.token_limit == 0 and prompt_logprobs is None:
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
        prompts = list(given)
        for place in self._riskiest_first(given):
            with naming_prompt(place, len(given)):
                if isinstance(given[place], str):
                    prompts[place] = self._tokenizer.encode(given[place], request.add_special_tokens)
                self._limits.check_length(len(prompts[place]), params)
        if not request.echo:
            return Job(prompts, params)
        return Job(prompts, params, [each if isinstance(each, str) else self.decode(each) for each in given])

    def chat(self, request: ChatRequest) -> Job:
        """Each protocol's request is translated into this one."""
        if request.echo:
            raise unsupported("echo")
        if request.token_limit == 0:
            raise ApiError(400, "max_tokens must be at least 1, or -1 for no limit.", param="max_tokens")
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        most_messages = max(limits.FEW_MESSAGES, self._limits.context // limits.TOKENS_PER_MESSAGE)
        self._check_count(len(request.messages), most_messages, "messages")
        most = limits.UNRENDERED_FACTOR * self._most_bytes
        self._check_count(_unrendered_size(request), most, "characters of messages and tools")
        self._check_values(request, self._most_bytes)
        params = self._params(
            request,
            {"max_tokens": None},
            logprobs=request.top_logprobs if request.logprobs else None,
            json_schema=_answer_schema(request),
        )
        turn = self._turn(request, params)
        if turn.params.json_schema != params.json_schema:
            _check_schema(request, turn.params.json_schema or {}, request.n)
        _check_strict_tools(turn.framing, request.n)
        compiled = turn.framing.compiled(self._preparer.compiled) if turn.framing else ()
        self._check_size(turn.prompt.text)
        self._check_pieces(turn.prompt)
        tokens = turn.prompt.tokens(request.add_special_tokens)
        return Job([tokens], turn.params, new_reader=turn.new_reader, framing=turn.framing, compiled=compiled)

    def tokenize(self, request: TokenizeTextRequest | TokenizeChatRequest | ChatRequest) -> list[int]:
        """Its text may be longer than the context, so that a client can find out by how much."""
        most = max(limits.MAX_TOKENIZED_BYTES, self._most_bytes)

        def check_size(text: str) -> None:
            if (size := len(text.encode())) > most:
                raise ApiError(400, f"The text has {size:,} bytes, and the limit is {most:,}. Send it in parts.")

        if isinstance(request, TokenizeTextRequest):
            check_size(request.prompt)
            return self._tokenizer.encode(request.prompt, request.add_special_tokens)
        if (size := _unrendered_size(request)) > (bound := limits.UNRENDERED_FACTOR * most):
            raise ApiError(400, f"The messages and tools have {size:,} characters, and the limit is {bound:,}.")
        self._check_values(request, most)
        if isinstance(request, ChatRequest):
            prompt = self._turn(request, SamplingParams(json_schema=_answer_schema(request))).prompt
        else:
            options = chat.TurnOptions(reasoning_effort=request.effort)
            prompt = next_turn(
                self.template, chat.ChatRequest(self._conversation(request), SamplingParams(), options)
            ).prompt
        check_size(prompt.text)
        return prompt.tokens(request.add_special_tokens)

    def decode(self, tokens: list[int]) -> str:
        if len(tokens) > (most := max(limits.MAX_DETOKENIZED_TOKENS, self._limits.context)):
            raise ApiError(400, f"There are {len(tokens):,} tokens, and the limit is {most:,}. Send them in parts.")
        vocab_size = self._limits.vocab_size
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise ApiError(400, f"Token id {token} is outside the vocabulary, 0 to {vocab_size - 1:,}.")
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def _riskiest_first(self, prompts: Sequence[str | list[int]]) -> list[int]:
        """The order in which to tokenize, so that little is done before a prompt turns out to have too many tokens.

        Only a text with about as many bytes as the context has tokens can. Those are bounded together, and go first.
        """
        sizes = []
        for place, prompt in enumerate(prompts):
            with naming_prompt(place, len(prompts)):
                sizes.append(self._check_size(prompt) if isinstance(prompt, str) else 0)
        return sorted(range(len(prompts)), key=lambda place: -sizes[place])

    def _check_size(self, text: str) -> int:
        """Returns its bytes. Tokenizing takes about a hundred bytes of memory for each."""
        self._check_count(size := len(text.encode()), self._most_bytes, "bytes of text")
        return size

    def _check_values(self, request: protocol.Conversation, most_bytes: int) -> None:
        """Each value is visited several times on its way through the template, and takes at least a token there."""
        texts = {
            place: {name for name, value in message if name == "content" or isinstance(value, str)}
            for place, message in enumerate(request.messages)
        }
        rest = request.model_dump_json(include=_FOR_THE_TEMPLATE, exclude={"messages": texts}, exclude_unset=True)
        most = most_bytes // limits.PROMPT_BYTES_PER_TOKEN
        self._check_count(sum(map(rest.count, ",[{")), most, "commas and opening brackets outside messages' texts")

    def _check_pieces(self, prompt: Prompt) -> None:
        """A chat's tokens are dearer than a raw prompt's, so one that is far too long is not tokenized to its end."""
        # Each cut adds a few tokens, so only a count well past the context is certain.
        most, counted = max(2 * self._limits.context, _ALWAYS_COUNTED), 0
        if len(prompt.text.encode()) <= 3 * most:  # cheaper to tokenize once than twice
            return
        for start in range(0, len(prompt.text), _PIECE):
            if (counted := counted + prompt.count_tokens(slice(start, start + _PIECE))) > most:
                about = counted * len(prompt.text) // min(start + _PIECE, len(prompt.text))
                raise PromptTooLongError(
                    f"This model's maximum context length is {self._limits.context} tokens, but the prompt has about "
                    f"{about} tokens, to judge by its beginning. Shorten the prompt."
                )

    def _check_count(self, count: int, most: int, counted: str) -> None:
        if count > most:
            raise PromptTooLongError(
                f"This model's maximum context length is {self._limits.context} tokens, for which this server reads at "
                f"most {most:,} {counted}, but the prompt has {count:,}. Shorten the prompt."
            )

    def _turn(self, request: ChatRequest, params: SamplingParams) -> Turn:
        choice = request.tool_choice
        options = {"parallel_tool_calls": request.parallel_tool_calls} | (
            chat.only_call_of(choice.function.name) if isinstance(choice, Tool) else {"tool_choice": choice}
        )
        asked = chat.TurnOptions(
            reasoning_effort=request.effort, thinking_token_budget=request.budget, streamed=request.stream, **options
        )
        return next_turn(self.template, chat.ChatRequest(self._conversation(request), params, asked))

    def _conversation(self, request: protocol.Conversation) -> Conversation:
        by_effort = self.template.thought_style.variables(request.effort)
        opens_turn = request.add_generation_prompt
        return Conversation.read(
            [message.model_dump(exclude_none=True) for message in request.messages],
            [tool.model_dump(exclude_none=True) for tool in request.tools],
            add_generation_prompt=not request.continue_final_message if opens_turn is None else opens_turn,
            continue_final_message=request.continue_final_message,
            variables=self._variables | by_effort | request.chat_template_kwargs,
        )

    def _params(self, request: GenerationRequest, fallbacks: Json, **others: Any) -> SamplingParams:
        if request.best_of not in (None, request.n):
            raise unsupported("best_of")
        given = request.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        if request.token_limit is not None:
            given["max_tokens"] = None if request.token_limit == -1 else request.token_limit
        given |= {name: value for name, value in others.items() if value is not None}
        if request.logit_bias:
            try:
                given["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
            except ValueError:
                raise ApiError(400, "The keys of logit_bias must be token ids.", param="logit_bias") from None
        samples = request.n * (len(request.prompts) if isinstance(request, CompletionRequest) else 1)
        if request.prediction is not None:
            given["prediction"] = text_of(request.prediction.content, separator="")
            if (size := len(given["prediction"].encode()) * samples) > (most := limits.MAX_PREDICTION_BYTES):
                message = f"prediction times samples is {size:,} bytes, and the limit is {most:,}."
                raise ApiError(400, f"{message} Shorten it, or ask for fewer samples.", param="prediction")
        given["structured_outputs"] = _pattern(request) or None
        if "json_schema" in given:
            _check_schema(request, given["json_schema"], samples)  # before SamplingParams copies it
        params = SamplingParams(**fallbacks | self.defaults | given)
        self._limits.check_params(params)  # before any prompt is tokenized
        return params


@contextmanager
def naming_prompt(place: int, count: int) -> Iterator[None]:
    """Say which prompt a refusal is about, if the request has several."""
    try:
        yield
    except InputError as error:
        raise (error if count == 1 else type(error)(f"prompt[{place}]: {error}")) from None


def _unrendered_size(request: protocol.Conversation) -> int:
    """The characters of all that the template is given, as JSON. A large image is refused as an image, first."""
    Conversation.read([{"role": message.role, "content": message.content or ""} for message in request.messages])
    return len(request.model_dump_json(include=_FOR_THE_TEMPLATE, exclude_unset=True))


def _check_schema(request: GenerationRequest, schema: Json, samples: int) -> None:
    if request.ignore_eos or request.min_tokens:
        raise ApiError(400, "Structured output ends where its JSON does. Leave out ignore_eos and min_tokens.")
    _check_sizes(schema, samples)


def _check_strict_tools(framing: Framing | None, samples: int) -> None:
    schemas = [each.source for each in framing.constraints] if framing else []
    size = sum(len(json.dumps(each, ensure_ascii=False, separators=(",", ":")).encode()) for each in schemas)
    if size > MAX_SCHEMA_BYTES:
        message = f"The schemas of the strict tools have {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}."
        raise ApiError(400, f"{message} Make fewer of them strict.", param="tools")
    for schema in schemas:
        _check_sizes(schema, samples)


def _check_sizes(schema: Json, samples: int) -> None:
    """The engine's thread computes the masks of every sample in one step."""
    sizes = measure_schema(schema)
    for size, most, counted in (
        (sizes.required_length, limits.MAX_DICTATED_CHARACTERS // samples, "characters of required text"),
        (sizes.optional_properties, int(limits.MAX_OPTIONAL_PROPERTIES / math.sqrt(samples)), "optional properties"),
    ):
        if size > most:
            message = f"A part of the schema has {size:,} {counted}, and the limit for this request is {most:,}."
            raise ApiError(400, f"{message} Shorten the schema, or ask for fewer samples.")


def _pattern(request: GenerationRequest) -> Json:
    """The choice, regex or grammar that the answer must fit, as arguments of `StructuredOutputsParams`."""
    pattern: Json = {}
    for older, kind in GUIDED.items():
        for given in getattr(request, older), getattr(request.structured_outputs, kind, None):
            if given is not None and pattern.setdefault(kind, given) != given:
                raise ApiError(400, f"{older} and structured_outputs differ. Give only one of them.", param=older)
    return pattern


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
    if any(schema != schemas[0] for schema in schemas):
        raise ApiError(400, "Give only one of response_format, guided_json, json_schema and structured_outputs.")
    schema = parse_json(schemas[0], "The schema") if isinstance(schemas[0], str) else schemas[0]
    if not isinstance(schema, dict):
        raise ApiError(400, "The schema must be a JSON object.")
    return schema
