"""The bodies of OpenAI's chat completions and completions, and of vLLM's routes for tokens."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from forerun.chat.conversation import ChatMessage, Conversation, Function
from forerun.chat.request import read_tool_choice
from forerun.server import limits
from forerun.server.dialects import without_hosted
from forerun.server.errors import ApiError
from forerun.server.protocol import Body, ContentPart, Count, GenerationRequest, Json, TokenIds, ToolName, without_nones
from forerun.server.translation import ChatBody, check_arguments


class _Message(ChatMessage):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    name: str | None = None
    tool_call_id: str | None = None


class _Function(Function):
    name: ToolName


class _Tool(ContentPart):
    type: Literal["function"] = "function"
    function: _Function


class ChoicesRequest(GenerationRequest):
    """vLLM's extras on the two routes whose answer is a list of choices."""

    return_token_ids: bool = False
    prompt_logprobs: Count | None = None


class ChatCompletionRequest(ChatBody, ChoicesRequest):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[_Tool], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    logprobs: bool = False
    top_logprobs: Count = 0
    include_reasoning: bool = True

    @field_validator("tools", mode="before")
    @classmethod
    def _without_hosted(cls, tools: Any) -> Any:
        return [tool for _, tool in without_hosted(tools)] if isinstance(tools, list) else tools

    @property
    def omits_thoughts(self) -> bool:
        return super().omits_thoughts or not self.include_reasoning

    def to_conversation(self) -> Conversation:
        check_arguments(function.arguments for message in self.messages for function, _ in message.functions())
        messages = [message.read(f"messages[{place}]") for place, message in enumerate(self.messages)]
        return self._conversation(messages, [tool.function.read() for tool in self.tools])

    def turn_options(self) -> Json:
        return super().turn_options() | read_tool_choice(self.tool_choice)

    def sampling(self) -> Json:
        if self._token_limit() == 0 and self.prompt_logprobs is None:
            raise ApiError(400, "max_tokens must be at least 1, or -1 for no limit.", param="max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        scores = {"logprobs": self.top_logprobs if self.logprobs else None, "prompt_logprobs": self.prompt_logprobs}
        return super().sampling() | without_nones(scores)


class CompletionRequest(ChoicesRequest):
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

    @property
    def samples(self) -> int:
        return self.n * len(self.prompts)

    def sampling(self) -> Json:
        if self.stream_options.include_drafters:
            message = "stream_options.include_drafters is only for /v1/chat/completions. Leave it out."
            raise ApiError(400, message, param="stream_options.include_drafters")
        scored = self.logprobs if self.echo and self.prompt_logprobs is None else self.prompt_logprobs
        if self._token_limit() == 0 and scored is None:
            if not self.echo:
                message = "max_tokens must be at least 1, unless echo or prompt_logprobs is set."
                raise ApiError(400, message, param="max_tokens")
            scored = 0  # The engine takes a request that writes nothing only as one that scores its prompt.
        return super().sampling() | without_nones({"logprobs": self.logprobs, "prompt_logprobs": scored})


class TokenizeTextRequest(Body):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(ChatCompletionRequest):
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    tokens: TokenIds
