"""From one sample's updates to the parts that a front shows."""

from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from forerun.chat.formats import HARMONY
from forerun.chat.parts import Arguments, CallStart, Part, Reasoning, Text, joined
from forerun.chat.readers import ChannelReader, Expected, FreeReader
from forerun.chat.thoughts import CHANNELS
from forerun.outputs import CompletionOutput, Update


class AnswerReader:
    """Reads one sample.

    `tags` are the added tokens that the format uses. Special ones are missing from an update's text, so they are put
    back for the parser and kept out of the parts. `taken_ids` are those of the conversation's earlier calls.
    """

    def __init__(self, expected: Expected, tags: Mapping[int, str], taken_ids: Collection[str] = ()) -> None:
        in_channels = expected.thoughts == CHANNELS or expected.calls is HARMONY
        self._reader = (ChannelReader if in_channels else FreeReader)(expected)
        self._format = expected.calls
        self._tags = tags
        self._ids = set(taken_ids)
        self._skipped: set[str] = set()
        self._waiting: deque[tuple[int, str]] = deque()
        """Tags and their places in the text, which lags behind the tokens while it may be a stop string."""
        self._written = self._released = 0
        self._token_ends = [0]
        """Where each token ends in the text that the parser gets."""
        self._latest: type[Part] | None = None
        self._space = ""
        """Held until it is known whether it only separates two kinds of part."""
        self._space_kind: type[Part] | None = None
        self._before_thoughts = ""
        """The space between text and a block of thoughts, which comes back if more text follows the block."""

    @property
    def has_broken_call(self) -> bool:
        """Whether a call was given out whose arguments are not valid JSON. No client should run the calls then."""
        return self._reader.has_broken_call

    @property
    def reasoning_tokens(self) -> int:
        """Those of the blocks that have ended, with their tags."""
        ends = self._token_ends
        return sum(bisect_right(ends, end) - bisect_right(ends, start) for start, end in self._reader.thought_spans)

    def read(self, update: Update) -> list[Part]:
        final = update.finish_reason is not None
        parts = [self._finished(part) for part in self._reader.feed(self._with_tags(update), final)]
        parts = [trimmed for part in parts for trimmed in self._trimmed(part)]
        if final and self._space_kind is Text and self._latest in (Text, None):
            parts.append(Text(self._space))
        return joined(parts)

    def fold(self, update: Update, sample: CompletionOutput) -> list[Part]:
        """Add what an update says to a sample's `content`, `reasoning` and `tool_calls`, and return those parts."""
        try:
            parts = self.read(update)
        except Exception:
            if update.error is None:
                raise
            return []  # The sample may have failed because this reader raised, and its end must reach the caller.
        for part in parts:
            match part:
                case Text(text):
                    sample.content += text
                case Reasoning(text):
                    sample.reasoning += text
                case CallStart(name, identity):
                    function = {"name": name, "arguments": ""}
                    sample.tool_calls.append({"id": identity, "type": "function", "function": function})
                case Arguments(text):
                    sample.tool_calls[-1]["function"]["arguments"] += text
        return parts

    def _with_tags(self, update: Update) -> str:
        for token, written in zip(update.token_ids, update.token_texts, strict=True):
            self._written += len(written)
            if not written and token in self._tags:
                written = self._tags[token]
                self._waiting.append((self._written, written))
                self._skipped.add(written)
            self._token_ends.append(self._token_ends[-1] + len(written))
        text, start = "", 0
        while self._waiting and (end := self._waiting[0][0] - self._released) <= len(update.text):
            text, start = text + update.text[start:end] + self._waiting.popleft()[1], end
        self._released += len(update.text)
        return text + update.text[start:]

    def _finished(self, part: Part) -> Part:
        if isinstance(part, CallStart):
            self._ids.add(identity := self._format.new_id(part.id, self._ids))
            return CallStart(part.name, identity)
        if isinstance(part, Text | Reasoning):
            for tag in self._skipped:
                part = replace(part, text=part.text.replace(tag, ""))
        return part

    def _trimmed(self, part: Part) -> Iterator[Part]:
        """Drops tags, blank thoughts, and the space between text and other parts, which templates write themselves."""
        kind = type(part)
        if kind is not self._space_kind:
            if kind is CallStart or (kind is Reasoning and self._latest is Text):
                self._before_thoughts = self._space if kind is Reasoning else ""
            self._space, self._space_kind = "", kind
        if isinstance(part, Reasoning) and part.is_tag:
            self._space, self._latest = "", CallStart  # What follows begins anew.
            return
        if isinstance(part, Text | Reasoning):
            text, self._space = self._space + part.text, ""
            if kind is Text and self._latest not in (Text, None):
                text = text.lstrip() and self._before_thoughts + text.lstrip()
            if kind is Text or self._latest is not Reasoning:
                kept = text.rstrip() if kind is Text or text.isspace() else text
                text, self._space = kept, text[len(kept) :]
            if not text:
                return
            part = kind(text)
        self._latest = kind
        yield part
