"""Tools on the way out: finds the calls in a model's text as it arrives. How the text is cut up changes nothing."""

import json
import re
from collections.abc import Collection
from typing import Any

from forerun.chat.parts import Arguments, CallStart, Part, Text


class AnswerReader:
    """Reads an answer that cannot call tools."""

    def feed(self, text: str, final: bool) -> list[Part]:
        return [Text(text)] if text else []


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


class FreeCallReader(AnswerReader):
    """Reads an answer in which the model may choose to call tools.

    A call is JSON after `<tool_call>` (Hermes), or JSON that opens the answer or follows another call (Llama 3, whose
    `<|python_tag|>` the detokenizer drops). Nothing constrains it, so it is held until it is whole: what then proves
    not to be a call of a known tool comes out as content.
    """

    _OPEN, _CLOSE = "<tool_call>", "</tool_call>"
    _BETWEEN_CALLS = re.compile(r"(?:[\s;]|</tool_call>)*")

    def __init__(self, names: Collection[str], many: bool = True) -> None:
        self._names = names
        self._many = many
        self._held = ""
        self._in_content = False
        self._called = False

    def feed(self, text: str, final: bool) -> list[Part]:
        self._held += text
        pieces: list[Part] = []
        while (found := self._in_text(final) if self._in_content else self._at_opening(final)) is not None:
            pieces += found
        return [piece for piece in pieces if piece != Text("")]

    def _at_opening(self, final: bool) -> list[Part] | None:
        """Take what is held where a call may begin. None means that more text must come first."""
        between = self._BETWEEN_CALLS.match(self._held) if self._called else None
        rest = self._held[between.end() :] if between else self._held.lstrip()
        if not final and (self._OPEN.startswith(rest) or self._CLOSE.startswith(rest)):
            return None
        tagged = rest.startswith(self._OPEN)
        source = rest.removeprefix(self._OPEN).lstrip()
        if source.startswith(("{", "[") if tagged else "{") or (tagged and not source):
            try:
                value, end = json.JSONDecoder().raw_decode(source)
                calls = self._calls(value)
            except (ValueError, RecursionError):
                if not final:
                    return None
                calls = []
            if calls:
                kept = calls if self._many else calls[: 0 if self._called else 1]
                self._held, self._called = source[end:], True
                return [piece for call in kept for piece in call]
        self._in_content = True
        if self._called:
            self._held = rest
        cut = self._held.index(self._OPEN) + len(self._OPEN) if tagged else 0
        content, self._held = self._held[:cut], self._held[cut:]
        return [Text(content)]

    def _in_text(self, final: bool) -> list[Part] | None:
        cut = self._held.find(self._OPEN)
        if cut >= 0:
            self._in_content = False
        else:
            cut = self._held.rfind("<")
            if final or cut < 0 or not self._OPEN.startswith(self._held[cut:]):
                cut = len(self._held)
            if cut == 0:
                return None
        content, self._held = self._held[:cut], self._held[cut:]
        return [Text(content)]

    def _calls(self, value: Any) -> list[tuple[CallStart, Arguments]]:
        calls = []
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict) or not isinstance(call.get("name"), str) or call["name"] not in self._names:
                return []
            arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
            if not isinstance(arguments, dict):
                return []
            calls.append(
                (CallStart(call["name"]), Arguments(json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
            )
        return calls
