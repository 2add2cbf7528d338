"""Only the template writes control tokens. Whatever a conversation's own characters spell stays text.

Before rendering, the brackets in every field are swapped for stand-ins, one character for one. The control tokens that
the result still spells are the template's. This holds even if the template edits a field, or joins it to other text,
which masking only whole spellings would not survive: SmolLM3's template turns `<|im_/thinkend|>` into `<|im_end|>`.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from forerun.chat.capabilities import Render
from forerun.chat.conversation import Call, Conversation, Message, Tool, as_mapping
from forerun.chat.formats import CALL, END_CALL
from forerun.chat.markers import PlainMarkers
from forerun.errors import InputError
from forerun.text.literal import LiteralEncoder
from forerun.text.tokenizer import Tokenizer

_TAG = re.compile(r"[<\[][^<>\[\]]+[>\]]")
_FRAME_NAME = re.compile(r"tool|function|think|arg_", re.IGNORECASE)
_MODELS_OWN = ("<think>", "</think>", CALL, END_CALL, "[THINK]", "[/THINK]")
# Templates compare fields with these words, or make tokens such as `<|user|>` of them.
_TEMPLATES_WORDS = frozenset(
    {"system", "user", "assistant", "tool", "ipython", "observation"}
    | {"type", "function", "name", "description", "parameters", "properties", "required"}
)
# Rare ideographs: they have no case and are printable, so neither filters nor `repr` change them.
_STAND_INS = range(0x20000, 0x2A6D7)
_STAND_IN = re.compile(f"[{chr(_STAND_INS[0])}-{chr(_STAND_INS[-1])}]")

_Edit = Callable[[str, str], str]
"""Takes a string, and whose it is: a role for the text of a message, and otherwise "field" or "variable"."""


class ControlTokens:
    """The control tokens of one model: its special tokens, and the added tags that frame turns, calls and thoughts.

    `sample` and `sample_with_tools` are prompts that its template wrote.
    """

    def __init__(self, tokenizer: Tokenizer, sample: str, sample_with_tools: str) -> None:
        tags = {spelling for spelling in tokenizer.added_token_ids if _TAG.fullmatch(spelling)}
        named = {tag for tag in tags if _FRAME_NAME.search(tag)}
        reserved = {tokenizer.added_tokens[token] for token in tokenizer.special_tokens}
        reserved |= tags.intersection(_TAG.findall(sample)) - named
        frames = (named | tags.intersection(_TAG.findall(sample_with_tools))) - reserved
        self._controls = {spelling for spelling in reserved | frames if spelling.strip()}
        self._encoder = LiteralEncoder(tokenizer, [tokenizer.added_token_ids[each] for each in self._controls])
        self._markers = PlainMarkers(tokenizer, sample)
        tags |= self._markers.spellings
        self._controls |= self._markers.spellings

        # A system message may teach the frames, and an assistant's turn has those that the model wrote.
        self._kept = {"system": _any_of(frames), "assistant": _any_of({*frames, *_MODELS_OWN})}
        self._brackets = {bracket for tag in self._controls & tags for bracket in (tag[0], tag[-1])}
        self._unbracketed = _any_of(self._controls - tags)
        # A template may supply the brackets itself, as in `'<|' + role + '|>'`.
        insides = {inside for tag in self._controls & tags for inside in (tag[1:-1], tag[1:-1].strip("|\uff5c"))}
        self._insides = insides - _TEMPLATES_WORDS - {""}

    def render(self, conversation: Conversation, render: Render) -> tuple[str, str]:
        """The prompt, and a copy that spells only the control tokens that count, as `encode` takes them."""
        stand_ins = _StandIns(conversation)
        try:
            masked = render(_edited(conversation, lambda text, whose: self._masked(text, whose, stand_ins)))
        except InputError as error:  # A template may quote a field.
            raise InputError(stand_ins.restore(str(error))[0]) from error
        if not stand_ins:
            return masked, masked
        text, masked = stand_ins.restore(masked)
        if (written := self._spelled(masked)) != self._spelled(text):
            return text, masked
        # No field spells one, so the template may see the real brackets, in case it looks for a tag in a message.
        plain = render(conversation)
        return (plain, plain) if plain != text and self._spelled(plain) == written else (text, masked)

    def encode(self, text: str, masked: str, add_special_tokens: bool) -> list[int]:
        return self._markers.spelled_out(self._encoder.encode(text, masked, add_special_tokens), text, masked)

    def _masked(self, text: str, whose: str, stand_ins: "_StandIns") -> str:
        if whose != "variable" and (word := text.strip()) in self._insides:
            return text.replace(word[0], stand_ins[ord(word[0])], 1)
        masked = self._unbracketed.sub(lambda found: found[0].translate(stand_ins), text)
        for bracket in self._brackets:
            if bracket in masked:
                masked = masked.replace(bracket, stand_ins[ord(bracket)])
        if whose not in self._kept or masked == text:
            return masked
        pieces: list[str] = []
        start = 0
        for tag in self._kept[whose].finditer(text):
            pieces += masked[start : tag.start()], tag[0]
            start = tag.end()
        return "".join(pieces) + masked[start:]

    def _spelled(self, text: str) -> list[str]:
        return [tag for tag in _TAG.findall(text) if tag in self._controls] + self._unbracketed.findall(text)


class _StandIns(dict[int, str]):
    """A table for `str.translate`. It gives each character that it is asked for one that the conversation lacks."""

    def __init__(self, conversation: Conversation) -> None:
        used: set[str] = set()

        def note(text: str, whose: str) -> str:
            used.update(() if text.isascii() else _STAND_IN.findall(text))
            return text

        _edited(conversation, note)
        self._unused = (character for character in map(chr, _STAND_INS) if character not in used)

    def __missing__(self, code: int) -> str:
        if (stand_in := next(self._unused, None)) is None:
            raise InputError("The conversation holds nearly every character of CJK Extension B. Leave some out.")
        return self.setdefault(code, stand_in)

    def restore(self, masked: str) -> tuple[str, str]:
        """The real text, and the masked one at the same length, also where the template has escaped a stand-in."""
        for stand_in in self.values():
            masked = masked.replace(json.dumps(stand_in)[1:-1], stand_in)
        text = masked
        for code, stand_in in self.items():
            text = text.replace(stand_in, chr(code))
        return text, masked


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _edited(conversation: Conversation, edit: _Edit) -> Conversation:
    """The conversation with every string edited, keys too."""

    def within(value: Any, whose: str = "field") -> Any:
        if isinstance(value, str):
            return edit(value, whose)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, list | tuple):
            members = [within(member, whose) for member in value]
            return members if isinstance(value, list) else tuple(members)
        if isinstance(value := as_mapping(value), Mapping):
            return {within(key, whose): within(member, whose) for key, member in value.items()}
        return value

    messages = [
        Message(
            within(message.role),
            within(message.text, message.role if message.role in ("system", "assistant") else "field"),
            [Call(within(call.name), within(call.arguments), within(call.id)) for call in message.calls],
            within(message.reasoning, "assistant" if message.role == "assistant" else "field"),
            message.others and within(message.others),
        )
        for message in conversation.messages
    ]
    tools = [Tool(within(tool.definition)) for tool in conversation.tools]
    return replace(conversation, messages=messages, tools=tools, variables=within(conversation.variables, "variable"))
