"""A last message that the model is to continue: its thoughts, its text, and any JSON value that it has begun."""

import re
from dataclasses import dataclass
from typing import Any, Self

from forerun.chat.conversation import Message
from forerun.chat.thoughts import ThoughtStyle
from forerun.errors import InputError

_STRING = r'"(?:[^"\\]|\\.?)*"?'
_LEXEME = re.compile(rf"{_STRING}|[\w.+-]+|\s+|.", re.DOTALL)
_OPENING = re.compile(r"[{\[]")


@dataclass(frozen=True)
class Prefill:
    thoughts: str | None
    """All that follows the opener of its block of thoughts, up to the closer. None if it has no block."""
    gap: str = ""
    """The white space after the closer."""
    text: str | None = None
    """None while the block is open."""

    @classmethod
    def of(cls, message: Message, style: ThoughtStyle) -> Self:
        """Thoughts that come apart from the text are open if there is no text yet."""
        form, text = style.format, message.text
        if message.role == "assistant" and message.reasoning and style.known:
            thoughts = style.padded(message.reasoning)
            if not text:
                return cls(thoughts)
            return cls(thoughts if thoughts[-1].isspace() else thoughts + form.last_space, form.gap, text)
        if message.role != "assistant" or not text.lstrip().startswith(form.opener.rstrip()):
            return cls(None, text=text)
        within = text.lstrip().removeprefix(form.opener.rstrip()).removeprefix(form.opener[len(form.opener.rstrip()) :])
        thoughts, closer, rest = within.partition(form.closer)
        if not closer:
            return cls(thoughts)
        if form.answer_head:
            return cls(thoughts, form.gap, rest.removeprefix(form.gap).removeprefix(form.answer_head))
        return cls(thoughts, rest.removesuffix(rest.lstrip()), rest.lstrip())


def begun_json(text: str) -> str | None:
    """The object or array that `text` has begun, after any words that lead up to it, with a grammar's white space.

    A closed one counts only if it is all of the text.
    """
    start = 0
    while opening := _OPENING.search(text, start):
        lexemes, depth = [], 0
        for lexeme in _LEXEME.finditer(text, opening.start()):
            lexemes.append(lexeme[0])
            if not (depth := depth + (lexeme[0] in "{[") - (lexeme[0] in "}]")):
                break
        start = lexeme.end()
        if depth or not (text[: opening.start()] + text[start:]).strip():
            return _laid_out(lexemes)
    return None


def with_keys_first(schema: Any, begun: str) -> Any:
    """A grammar writes properties in their schema's order, so those that `begun` names move to the front."""
    lexemes = _LEXEME.findall(begun)
    keys = [
        each[1:-1] for each, after in zip(lexemes, [*lexemes[1:], ":"], strict=True) if after == ":" and each[-1] == '"'
    ]
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    unfinished = lexemes[-1][1:] if re.fullmatch(r'"[^"]+', lexemes[-1]) and lexemes[-3:-2] != [":"] else None

    def rank(name: str) -> int:
        return places.get(name, len(places) + (not (unfinished and str(name).startswith(unfinished))))

    def reordered(value: Any, key: str | None = None) -> Any:
        if isinstance(value, list):
            return [reordered(member) for member in value]
        if not isinstance(value, dict):
            return value
        return {
            name: reordered(value[name], name) for name in (sorted(value, key=rank) if key == "properties" else value)
        }

    try:
        return reordered(schema)
    except RecursionError:
        raise InputError("The JSON schema nests too deeply. Flatten it.") from None


def _laid_out(lexemes: list[str]) -> str:
    if lexemes[-1].isspace() and lexemes[-2][0] in "-0123456789":
        raise InputError("The message to continue ends with a number and white space. Remove the white space.")
    laid_out = "".join(f"{each} " if each in ",:" else each for each in lexemes if not each.isspace())
    # Where the prefill has no space after its last separator, the model writes it.
    return laid_out[:-1] if lexemes[-1] in ",:" else laid_out
