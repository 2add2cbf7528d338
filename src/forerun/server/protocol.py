"""The bodies of requests: OpenAI's fields, vLLM's extras, and ours. `SamplingParams` checks the sampling values."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from forerun.chat.thoughts import Effort
from forerun.server import dialects, limits


def _whole(number: Any) -> Any:
    """JSON has one kind of number, and some clients write 3 as 3.0."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _all_whole(numbers: Any) -> Any:
    return list(map(_whole, numbers)) if isinstance(numbers, list) and float in map(type, numbers) else numbers


_WHOLE = BeforeValidator(_whole)
Whole = Annotated[int, _WHOLE]
Count = Annotated[int, Field(ge=0), _WHOLE]
TokenLimit = Annotated[int, Field(ge=-1), _WHOLE]
"""-1 is no limit."""
TokenIds = Annotated[list[int], Field(fail_fast=True), BeforeValidator(_all_whole)]
_ListedTokenIds = Annotated[list[int], Field(max_length=limits.MAX_LISTED_TOKENS), BeforeValidator(_all_whole)]
_Choices = Annotated[list[str], Field(fail_fast=True)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
StopString = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]


class Part(BaseModel):
    """An object in which null means the same as leaving a field out."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class TextPart(Part):
    type: Literal["text"]
    text: str


Content = str | Annotated[list[TextPart], Field(fail_fast=True)]


def text_of(content: Content, separator: str = "\n") -> str:
    return content if isinstance(content, str) else separator.join(part.text for part in content)


class FunctionCall(Part):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    """`forerun.chat` reads the parts, and refuses those that are not text."""
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content")
        return self


class Function(Part):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"] = "function"
    function: Function


class JsonSchema(Part):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('The type json_schema needs "json_schema": {"schema": ...}')
        if self.type != "json_schema" and (self.json_schema or "schema" in (self.model_extra or {})):
            raise ValueError('A schema is enforced only as {"type": "json_schema", "json_schema": {"schema": ...}}')
        return self


class StructuredOutputs(Part):
    model_config = ConfigDict(extra="forbid")

    definition: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    choice: _Choices | None = None
    regex: str | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False
    """JSON has one layout in either case."""
    disable_additional_properties: Literal[False] = False


class Prediction(Part):
    type: Literal["content"] = "content"
    content: Content


class Options(Part):
    """Settings that are nested in a request. The log names those that are not known, as it does the request's own."""

    @model_validator(mode="after")
    def _notice_other_fields(self) -> Self:
        dialects.notice_unknown(self.model_extra or {})
        return self


class StreamOptions(Options):
    include_usage: bool = False


class Body(Part):
    model: str | None = None

    @model_validator(mode="after")
    def _judge_other_fields(self) -> Self:
        dialects.judge(self.model_extra or {})
        return self


class Sampling(Part):
    """The fields that go to `SamplingParams` as they are."""

    n: Annotated[int, Field(ge=1, le=limits.MAX_N), _WHOLE] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: Whole | None = None
    min_p: float | None = None
    seed: Whole | None = None
    max_tokens: TokenLimit | None = None
    min_tokens: Whole | None = None
    stop: Annotated[list[StopString], Field(max_length=limits.MAX_STOP_STRINGS)] = []
    stop_token_ids: _ListedTokenIds | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    speculate: bool | None = None

    @field_validator("stop", mode="before", json_schema_input_type=list[StopString] | StopString)
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        if isinstance(stop, str):
            return [stop] if stop else []
        return stop


class GenerationRequest(Body, Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: TokenLimit | None = None
    best_of: Whole | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=limits.MAX_LISTED_TOKENS)] | None = None
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_choice: _Choices | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputs | None = None
    prediction: Prediction | None = None

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, given: Any) -> Any:
        return dialects.in_our_words(given) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _belongs_to_its_route(self) -> Self:
        dialects.refuse_other_routes_fields(self.model_extra or {})
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class Thinking(Options):
    """Anthropic's field, which other servers take in a chat completion too."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized"] = "summarized"


class Conversation(Part):
    """What a chat template is given."""

    messages: Annotated[list[Message], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    thinking: Thinking | None = None

    @property
    def effort(self) -> Effort | None:
        if self.thinking is None:
            return self.reasoning_effort
        return "none" if self.thinking.type == "disabled" else self.reasoning_effort or "high"


class ChatRequest(GenerationRequest, Conversation):
    logprobs: bool = False
    top_logprobs: Count = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    echo: bool = False
    thinking_token_budget: TokenLimit = Field(
        -1, validation_alias=AliasChoices("thinking_token_budget", "reasoning_budget")
    )

    @property
    def budget(self) -> int | None:
        """The least of those that are given."""
        given = (self.thinking_token_budget, self.thinking and self.thinking.budget_tokens)
        return min((each for each in given if isinstance(each, int) and each >= 0), default=None)


class CompletionRequest(GenerationRequest):
    prompt: (
        str | TokenIds | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    echo: bool = False
    logprobs: Count | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _few_enough(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) > limits.MAX_SAMPLES and isinstance(prompt[0], list | str):
            raise ValueError(f"There are {len(prompt):,} prompts, and the limit is {limits.MAX_SAMPLES}. Send fewer")
        return prompt

    @property
    def prompts(self) -> list[Any]:
        """Each prompt, as text or as token ids."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt


class TokenizeTextRequest(Body):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(Body, Conversation):
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    tokens: TokenIds
