"""Finds the reasoning and the calls in a model's text as it arrives. How the text is cut up changes nothing."""

import json
import re
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from forerun.chat.conversation import read_arguments
from forerun.chat.parts import Arguments, CallStart, Part, Reasoning, Text
from forerun.chat.tags import CALL, END_CALL, END_THINK, THINK
from forerun.outputs import Update
from forerun.text.stops import start_of_unfinished


class AnswerReader:
    """Reads one sample. This one takes everything for text."""

    def read(self, update: Update) -> list[Part]:
        return self.feed(update.text, final=update.finish_reason is not None)

    def feed(self, text: str, final: bool) -> list[Part]:
        return [Text(text)] if text else []


class SkippedTagReader(AnswerReader):
    """Shows `reader` the tags that are special tokens, which the detokenizer skips. They stay out of the parts."""

    def __init__(self, reader: AnswerReader, tags: Mapping[int, str]) -> None:
        self._reader = reader
        self._tags = tags
        self._skipped: set[str] = set()
        self._waiting: deque[tuple[int, str]] = deque()
        """Tags and their places in the text, which lags behind the tokens while it may be a stop string."""
        self._written = self._released = 0

    def read(self, update: Update) -> list[Part]:
        for token, written in zip(update.token_ids, update.token_texts, strict=True):
            self._written += len(written)
            if not written and token in self._tags:
                self._waiting.append((self._written, self._tags[token]))
                self._skipped.add(self._tags[token])
        text, start = "", 0
        while self._waiting and (end := self._waiting[0][0] - self._released) <= len(update.text):
            text, start = text + update.text[start:end] + self._waiting.popleft()[1], end
        self._released += len(update.text)
        parts = self._reader.feed(text + update.text[start:], final=update.finish_reason is not None)
        return _without_empty([self._without_tags(part) for part in parts])

    def _without_tags(self, part: Part) -> Part:
        if isinstance(part, Text | Reasoning):
            for tag in self._skipped:
                part = replace(part, text=part.text.replace(tag, ""))
        return part


class ForcedCallReader(AnswerReader):
    """Reads JSON that `ToolStyle.call_schema` constrains. Its layout is certain, so arguments flow as they come."""

    _HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "[^"]+": $')

    def __init__(self) -> None:
        self._head = ""
        self._in_arguments = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def feed(self, text: str, final: bool) -> list[Part]:
        pieces: list[Part] = []
        start = 0
        for end, character in enumerate(text, 1):
            if not self._in_arguments:
                self._head += character
                if head := self._HEAD.search(self._head):
                    pieces.append(CallStart(json.loads(head[1])))
                    self._head, self._in_arguments, start = "", True, end
            elif self._closes_arguments(character):
                pieces.append(Arguments(text[start:end]))
                self._in_arguments = False
        if self._in_arguments and text[start:]:
            pieces.append(Arguments(text[start:]))
        return pieces

    def _closes_arguments(self, character: str) -> bool:
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped, self._in_string = character == "\\", character != '"'
        elif character == '"':
            self._in_string = True
        elif character in "{}":
            self._depth += 1 if character == "{" else -1
        return self._depth == 0


class FreeReader(AnswerReader):
    """Reads an answer in which the model may reason, and may choose to call the tools that `names` lists.

    A call is JSON after one of `openers` (Hermes), or JSON that opens the answer or follows another call (Llama 3).
    Nothing constrains it, so it is held until it is whole: what then proves not to be a call of a known tool comes out
    as text. A call that the model only thinks of is not made. With `reasoning`, the prompt has opened the block.

    Each state takes what it can of the held text, or gives None if more must come first.
    """

    _BETWEEN_CALLS = re.compile(rf"(?:[\s;]|{END_CALL})*")
    _DECODER = json.JSONDecoder(strict=False)  # Models write raw newlines in strings.

    def __init__(
        self, names: Collection[str] = (), many: bool = True, reasoning: bool = False, openers: Sequence[str] = (CALL,)
    ) -> None:
        self._names = names
        self._many = many
        self._openers = tuple(openers) if names else ()
        self._held = ""
        self._state: Callable[[bool], list[Part] | None] = self._in_reasoning if reasoning else self._at_opening
        self._called = False

    def feed(self, text: str, final: bool) -> list[Part]:
        self._held += text
        parts: list[Part] = []
        while (found := self._state(final)) is not None:
            parts += found
        return _without_empty(parts)

    def _at_opening(self, final: bool) -> list[Part] | None:
        """Where reasoning or a call may begin."""
        between = self._BETWEEN_CALLS.match(self._held) if self._called else None
        rest = self._held[between.end() :] if between else self._held.lstrip()
        if not final and any(tag.startswith(rest) for tag in (THINK, END_CALL, *self._openers)):
            return None
        opener = next((tag for tag in self._openers if rest.startswith(tag)), "")
        source = rest.removeprefix(opener).lstrip()
        if self._names and (source.startswith(("{", "[") if opener else "{") or (opener and not source)):
            try:
                value, end = self._DECODER.raw_decode(source)
                calls = self._calls(value)
            except (ValueError, RecursionError):
                if not final:
                    return None
                calls = []
            if calls:
                kept = calls if self._many else calls[: 0 if self._called else 1]
                self._held, self._called = source[end:], True
                return [part for call in kept for part in call]
        if self._called:
            self._held = rest
        space = len(self._held) - len(rest)
        if rest.startswith(THINK):
            self._state = self._in_reasoning
            return [Reasoning(self._take(space + len(THINK)), is_tag=True)]
        self._state = self._in_text
        return [Text(self._take(space + len(opener)))]

    def _in_reasoning(self, final: bool) -> list[Part] | None:
        thoughts = self._take_before([END_THINK], final)
        if not self._held.startswith(END_THINK):
            return [Reasoning(thoughts)] if thoughts else None
        self._state = self._at_opening
        return [Reasoning(thoughts), Reasoning(self._take(len(END_THINK)), is_tag=True)]

    def _in_text(self, final: bool) -> list[Part] | None:
        text = self._take_before([THINK, *self._openers] if self._names else [], final)
        if self._held.startswith(self._openers):
            self._state = self._at_opening
        elif self._held.startswith(THINK):
            self._state = self._at_late_block
        elif not text:
            return None
        return [Text(text)]

    def _at_late_block(self, final: bool) -> list[Part] | None:
        """In the middle of a text the tag may only be a mention, so it hides calls only if its block is closed."""
        end = self._held.find(END_THINK)
        if end < 0 and not final:
            return None
        self._state = self._in_text
        return [Text(self._take(len(THINK) if end < 0 else end + len(END_THINK)))]

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _take_before(self, tags: Sequence[str], final: bool) -> str:
        """The held text up to the first of `tags`, or to an ending that may become one."""
        places = [place for tag in tags if (place := self._held.find(tag)) >= 0]
        if not final:
            places += [start_of_unfinished(tag, self._held) for tag in tags]
        return self._take(min(places, default=len(self._held)))

    def _calls(self, value: Any) -> list[tuple[CallStart, Arguments]]:
        calls = []
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict) or not isinstance(call.get("name"), str) or call["name"] not in self._names:
                return []
            if len(call) > 1 and not call.keys() & {"arguments", "parameters"}:
                return []
            arguments = read_arguments(call.get("arguments", call.get("parameters")))
            if not isinstance(arguments, dict):
                return []
            calls.append((CallStart(call["name"]), Arguments(_as_json(arguments))))
        return calls


def _as_json(arguments: dict[str, Any]) -> str:
    """JSON that is valid Unicode, even if the model wrote the escape of a lone surrogate."""
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def _without_empty(parts: list[Part]) -> list[Part]:
    return [part for part in parts if isinstance(part, CallStart) or part.text]
