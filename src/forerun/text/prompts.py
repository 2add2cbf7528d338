"""The forms in which the Python API takes a prompt."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from forerun.errors import InputError, shown

if TYPE_CHECKING:
    from forerun.text.tokenizer import Tokenizer


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """Only for the output to repeat."""
    cache_salt: NotRequired[str]


Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, a `TextPrompt` or a `TokensPrompt`."""


def encode_prompt(tokenizer: "Tokenizer", prompt: Any) -> tuple[str | None, Any]:
    """A prompt's text, if it has one, and its tokens, which the engine checks."""
    if isinstance(prompt, str):
        return prompt, tokenizer.encode(prompt)
    if not isinstance(prompt, Mapping):
        return None, prompt
    if not (forms := prompt.keys() - {"cache_salt"}) or not forms <= {"prompt", "prompt_token_ids"}:
        raise InputError(f'A prompt dictionary has "prompt" or "prompt_token_ids", not {shown(list(prompt))}.')
    if "prompt_token_ids" in prompt:
        return prompt.get("prompt"), prompt["prompt_token_ids"]
    return prompt["prompt"], tokenizer.encode(prompt["prompt"])
