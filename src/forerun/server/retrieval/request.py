"""The bodies of OpenAI's embeddings, and of the reranking that Cohere, Jina and vLLM have in common."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from forerun.errors import InputError
from forerun.server import limits
from forerun.server.protocol import Body, Count, Whole

_Texts = Annotated[list[str], Field(min_length=1, max_length=limits.MAX_ENCODED_TEXTS, fail_fast=True)]


def _as_texts(given: Any) -> Any:
    if isinstance(given, list) and given and isinstance(given[0], int | float | list):
        raise ValueError(
            "Token ids are refused, since those of another tokenizer would give wrong vectors. Send text: "
            "in LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"
        )
    return [given] if isinstance(given, str) else given


def _refuse(given: Any) -> None:
    raise ValueError("This server does not support that field, which would change the answer. Leave it out")


_Lacked = Annotated[None, BeforeValidator(_refuse)]


class EncodingRequest(Body):
    truncate_prompt_tokens: Annotated[Whole, Field(ge=-1)] | None = None
    """-1 is the model's length."""
    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))
    # Other servers' fields, at the values that change nothing.
    add_special_tokens: Literal[True] = True
    truncation_side: Literal["right"] = "right"
    use_activation: Literal[True] = True
    instruction: _Lacked = None

    def cut_at(self, longest: int) -> int | None:
        """The length to which inputs are cut, if the request asks for that."""
        asked = self.truncate_prompt_tokens
        if asked == 0 or (asked or 0) > longest:
            message = f"truncate_prompt_tokens must be from 1 to {longest}, or -1 for the model's length."
            raise InputError(message, param="truncate_prompt_tokens")
        if asked is None and not self._wants_truncation():
            return None
        return longest if asked in (None, -1) else asked

    def _wants_truncation(self) -> bool:
        return self.truncate


class EmbeddingRequest(EncodingRequest):
    input: Annotated[_Texts, BeforeValidator(_as_texts)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Whole, Field(ge=1)] | None = None
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"
    normalize: _Lacked = None
    prompt_name: _Lacked = None


class RerankRequest(EncodingRequest):
    query: str
    documents: _Texts
    top_n: Count = 0
    """0 returns all."""
    return_documents: bool = True
    max_tokens_per_doc: Count = 0
    max_chunks_per_doc: Literal[1] = 1
    rank_fields: list[Literal["text"]] = Field(default_factory=list)

    @field_validator("documents", mode="before")
    @classmethod
    def _texts_of_objects(cls, documents: Any) -> Any:
        if not isinstance(documents, list):
            return documents
        return [each.get("text") if isinstance(each, dict) else each for each in documents]

    def _wants_truncation(self) -> bool:
        return self.truncate or bool(self.max_tokens_per_doc)
