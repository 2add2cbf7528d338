"""What the bodies of all routes share: OpenAI's fields, vLLM's extras, and ours.

They check a request's shape and size. `SamplingParams` checks the sampling values.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from forerun.compat.fields import GUIDED
from forerun.server import dialects, limits
from forerun.server.bodies import parse_json
from forerun.server.errors import ApiError

Json = dict[str, Any]


def without_nones(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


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


class ContentPart(BaseModel):
    """An object in which null means the same as leaving a field out."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return without_nones(given) if isinstance(given, dict) else given


class TextPart(ContentPart):
    type: Literal["text"]
    text: str


class JsonSchema(ContentPart):
    definition: Json = Field(alias="schema")


class ResponseFormat(ContentPart):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('The type json_schema needs "json_schema": {"schema": ...}')
        if self.type != "json_schema" and (self.json_schema or "schema" in (self.model_extra or {})):
            raise ValueError('A schema is enforced only as {"type": "json_schema", "json_schema": {"schema": ...}}')
        return self


class StructuredOutputs(ContentPart):
    model_config = ConfigDict(extra="forbid")

    definition: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    choice: _Choices | None = None
    regex: str | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False
    """JSON has one layout in either case."""
    disable_additional_properties: Literal[False] = False


class Prediction(ContentPart):
    type: Literal["content"] = "content"
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Options(ContentPart):
    """Settings that are nested in a request. The log names those that are not known, as it does the request's own."""

    @model_validator(mode="after")
    def _notice_other_fields(self) -> Self:
        dialects.notice_unknown(self.model_extra or {})
        return self


class StreamOptions(Options):
    include_usage: bool = False
    include_drafters: bool = False


class Body(ContentPart):
    model: str | None = None
    cache_salt: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _judge_other_fields(self) -> Self:
        dialects.judge(self.model_extra or {})
        return self

    def user_labels(self) -> Json:
        """The fields that say whose request this is."""
        others = self.model_extra or {}
        return {name: others[name] for name in ("user", "prompt_cache_key", "safety_identifier") if others.get(name)}


class Sampling(ContentPart):
    """The fields that go to `SamplingParams` as they are."""

    n: Annotated[int, Field(ge=1), _WHOLE] = 1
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
        return [stop] if isinstance(stop, str) else stop


class GenerationRequest(Body, Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: TokenLimit | None = None
    best_of: Whole | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=limits.MAX_LISTED_TOKENS)] | None = None
    response_format: ResponseFormat | None = None
    guided_json: Json | str | None = None
    guided_choice: _Choices | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputs | None = None
    prediction: Prediction | None = None

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, given: Any) -> Any:
        return dialects.in_our_words(given, cls.model_fields) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _belongs_to_its_route(self) -> Self:
        dialects.refuse_other_routes_fields(self.model_extra or {})
        if self.best_of not in (None, self.n):
            raise dialects.unsupported("best_of")
        return self

    @property
    def samples(self) -> int:
        return self.n

    def sampling(self) -> Json:
        """The arguments of `SamplingParams` that the request gives."""
        given = self.model_dump(include=set(Sampling.model_fields), exclude_unset=True)
        if (limit := self._token_limit()) is not None:
            given["max_tokens"] = None if limit == -1 else limit
        others = {
            "logit_bias": self._biases() or None,
            "prediction": self.prediction and self.prediction.text,
            "structured_outputs": self._pattern() or None,
            "json_schema": self._schema(),
        }
        return given | without_nones(others)

    def _token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def _biases(self) -> dict[int, float]:
        try:
            return {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        except ValueError:
            raise ApiError(400, "The keys of logit_bias must be token ids.", param="logit_bias") from None

    def _pattern(self) -> Json:
        """The choice, regex or grammar that the answer must fit, as arguments of `StructuredOutputsParams`."""
        pattern: Json = {}
        for older, kind in GUIDED.items():
            for given in getattr(self, older), getattr(self.structured_outputs, kind, None):
                if given is not None and pattern.setdefault(kind, given) != given:
                    raise ApiError(400, f"{older} and structured_outputs differ. Give only one of them.", param=older)
        return pattern

    def _schemas(self) -> list[Json | str | None]:
        """What each of the fields that can hold the answer's schema says."""
        form, structured = self.response_format, self.structured_outputs
        return [
            form.json_schema.definition if form and form.json_schema else None,
            {"type": "object"} if form and form.type == "json_object" else None,
            self.guided_json,
            structured.definition if structured else None,
            {"type": "object"} if structured and structured.json_object else None,
        ]

    def _schema(self) -> Json | None:
        schemas = [schema for schema in self._schemas() if schema is not None]
        if not schemas:
            return None
        if any(schema != schemas[0] for schema in schemas):
            raise ApiError(400, "The request has several schemas for the answer. Give only one.")
        schema = parse_json(schemas[0], "The schema") if isinstance(schemas[0], str) else schemas[0]
        if not isinstance(schema, dict):
            raise ApiError(400, "The schema must be a JSON object.")
        return schema
