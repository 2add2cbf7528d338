"""A conversation as a prompt, for a model with a chat template or without one."""

from typing import TYPE_CHECKING, Any

from forerun.errors import InputError

if TYPE_CHECKING:
    from forerun.text.tokenizer import Tokenizer


def encode_prompt(tokenizer: "Tokenizer", messages: list[dict[str, Any]], raw: bool = False) -> list[int]:
    """Tokens of `messages` in the chat template. If `raw`, or without a template, of a lone user message as it is."""
    if tokenizer.has_chat_template and not raw:
        return tokenizer.encode_chat(messages)
    if len(messages) == 1 and messages[0]["role"] == "user" and isinstance(messages[0].get("content"), str):
        return tokenizer.encode(messages[0]["content"])
    way_out = "Leave out --raw" if raw else "This model has none: give one with --chat-template"
    raise InputError(f"A system message or a conversation needs a chat template. {way_out}, or send one plain prompt.")
