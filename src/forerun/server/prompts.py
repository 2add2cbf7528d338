"""Turns a request into what the engine takes. It renders and tokenizes, so it runs off the event loop."""

import json
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from forerun.chat.conversation import Conversation
from forerun.chat.defaults import RAW_MAX_TOKENS, SamplingDefaults
from forerun.chat.enforcement import naming_the_tool
from forerun.chat.request import ChatRequest, TurnOptions
from forerun.chat.template import ChatTemplate, Prompt
from forerun.chat.turn import next_turn
from forerun.config import SamplingParams
from forerun.config.scope import Scope
from forerun.errors import PromptTooLongError
from forerun.server import limits
from forerun.server.completions import CompletionRequest
from forerun.server.errors import ApiError
from forerun.server.job import Job, naming_prompt
from forerun.server.protocol import GenerationRequest, Json
from forerun.server.schemas import check_answer_schema, check_strict_tools
from forerun.server.settings import ModelConfig
from forerun.server.translation import ChatBody

if TYPE_CHECKING:
    from forerun.engine import Engine

_PIECE = 4096  # characters
_ALWAYS_COUNTED = 16_384  # tokens


class Prompter:
    """`think_first` is the field of `TurnOptions`, for every chat."""

    def __init__(
        self, engine: "Engine", config: ModelConfig, defaults: SamplingDefaults, think_first: bool | None = None
    ) -> None:
        self._tokenizer = engine.tokenizer
        self._limits = engine.limits
        self._preparer = engine.preparer
        self._defaults = defaults
        self._max_n = config.max_n
        self._one_user_per_key = config.one_user_per_key
        self._options: Json = {"default_variables": config.default_chat_template_kwargs, "think_first": think_first}
        self._most_bytes = max(limits.MAX_PROMPT_BYTES, limits.PROMPT_BYTES_PER_TOKEN * engine.limits.context)
        self._most_tokenized = max(limits.MAX_TOKENIZED_BYTES, self._most_bytes)
        self.template = ChatTemplate.configured(
            engine.tokenizer, engine.config, tool_format=config.tool_format, reasoning_parser=config.reasoning_parser
        )

    def checked_samples(self, body: GenerationRequest) -> int:
        """How many samples a request asks for. It is cheap, so the event loop can call it before it takes places."""
        if body.n > self._max_n:
            message = f"n is more than the limit of {self._max_n:,}. Ask for fewer, or raise --max-n."
            raise ApiError(400, message, param="n")
        if body.samples > (most := max(limits.MAX_SAMPLES, self._max_n)):
            message = f"Prompts times n come to {body.samples:,} samples, and the limit is {most:,}. Send fewer."
            raise ApiError(400, message, param="prompt")
        return body.samples

    def completion(self, body: CompletionRequest, scope: Scope) -> Job:
        params, given = self._params(body, RAW_MAX_TOKENS), body.prompts
        prompts = list(given)
        for place in self._riskiest_first(given):
            with naming_prompt(place, len(given)):
                if isinstance(given[place], str):
                    prompts[place] = self._tokenizer.encode(given[place], body.add_special_tokens)
                self._limits.check_length(len(prompts[place]), params)
        echoes = [each if isinstance(each, str) else self.decode(each) for each in given] if body.echo else None
        return Job(prompts, params, self._scope(body, scope), echoes)

    def chat(self, body: ChatBody, conversation: Conversation, scope: Scope) -> Job:
        most_messages = max(limits.FEW_MESSAGES, self._limits.context // limits.TOKENS_PER_MESSAGE)
        self._check_count(len(conversation.messages), most_messages, "messages")
        characters, values = _unrendered_sizes(conversation)
        self._check_count(characters, limits.UNRENDERED_FACTOR * self._most_bytes, "characters of messages and tools")
        self._check_values(values, self._most_bytes)

        request, scope = self._request(body, conversation), self._scope(body, scope)
        turn = next_turn(self.template, request)
        compile_one = partial(self._preparer.compiled, scope=scope)
        with naming_the_tool(request, compile_one):
            if turn.params.json_schema != request.params.json_schema:
                check_answer_schema(body, turn.params.json_schema or {})
            check_strict_tools(turn.structural_tags, body.samples)
            compiled = [compile_one(each) for each in turn.structural_tags.constraints] if turn.structural_tags else []
            compiled += [compile_one(turn.params.constraint)] if turn.params.constraint else []
        self._check_size(turn.prompt.text)
        self._check_pieces(turn.prompt)
        tokens = turn.prompt.tokens(body.add_special_tokens)
        return Job(
            [tokens],
            turn.params,
            scope,
            new_reader=turn.new_reader,
            structural_tags=turn.structural_tags,
            compiled=compiled,
        )

    def tokenize_text(self, text: str, add_special_tokens: bool) -> list[int]:
        """It may be longer than the context, so that a client can find out by how much."""
        self._check_tokenized_size(text)
        return self._tokenizer.encode(text, add_special_tokens)

    def tokenize_chat(self, body: ChatBody, conversation: Conversation) -> list[int]:
        """The prompt that `chat` would make. It too may be longer than the context."""
        characters, values = _unrendered_sizes(conversation)
        if characters > (most := limits.UNRENDERED_FACTOR * self._most_tokenized):
            raise ApiError(400, f"The messages and tools have {characters:,} characters, and the limit is {most:,}.")
        self._check_values(values, self._most_tokenized)
        prompt = next_turn(self.template, self._request(body, conversation)).prompt
        self._check_tokenized_size(prompt.text)
        return prompt.tokens(body.add_special_tokens)

    def decode(self, tokens: list[int]) -> str:
        if len(tokens) > (most := max(limits.MAX_DETOKENIZED_TOKENS, self._limits.context)):
            raise ApiError(400, f"There are {len(tokens):,} tokens, and the limit is {most:,}. Send them in parts.")
        vocab_size = self._limits.vocab_size
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise ApiError(400, f"Token id {token} is outside the vocabulary, 0 to {vocab_size - 1:,}.")
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def _scope(self, body: GenerationRequest, of_key: Scope) -> Scope:
        scope = of_key.within(body.cache_salt)
        return scope if self._one_user_per_key else scope.for_user(body.user_labels())

    def _request(self, body: ChatBody, conversation: Conversation) -> ChatRequest:
        return ChatRequest(conversation, self._params(body), TurnOptions(**body.turn_options(), **self._options))

    def _params(self, body: GenerationRequest, max_tokens: int | None = None) -> SamplingParams:
        given = body.sampling()
        if (size := len(given.get("prediction", "").encode()) * body.samples) > (most := limits.MAX_PREDICTION_BYTES):
            message = f"prediction times samples is {size:,} bytes, and the limit is {most:,}."
            raise ApiError(400, f"{message} Shorten it, or ask for fewer samples.", param="prediction")
        if "json_schema" in given:
            check_answer_schema(body, given["json_schema"])  # before SamplingParams copies it
        params = self._defaults.params(given, max_tokens)
        self._limits.check_params(params)  # before any prompt is tokenized
        return params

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

    def _check_tokenized_size(self, text: str) -> None:
        if (size := len(text.encode())) > (most := self._most_tokenized):
            raise ApiError(400, f"The text has {size:,} bytes, and the limit is {most:,}. Send it in parts.")

    def _check_values(self, values: int, most_bytes: int) -> None:
        """Each value is visited several times on its way through the template, and takes at least a token there."""
        most = most_bytes // limits.PROMPT_BYTES_PER_TOKEN
        self._check_count(values, most, "commas and opening brackets outside messages' texts")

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


def _unrendered_sizes(conversation: Conversation) -> tuple[int, int]:
    """The characters of all that the template is given, and about how many values it has beside the texts."""
    messages = conversation.messages
    calls = [(call.name, call.id, call.arguments) for message in messages for call in message.calls]
    others = [message.others for message in messages if message.others]
    tools = [tool.definition for tool in conversation.tools]
    rest = json.dumps([calls, others, tools, conversation.variables], ensure_ascii=False, separators=(",", ":"))
    texts = sum(len(message.text) + len(message.reasoning or "") for message in messages)
    return texts + len(rest), sum(map(rest.count, ",[{"))
