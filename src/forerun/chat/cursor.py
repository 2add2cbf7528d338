"""Parsing text that is still being written. A parser is a generator, which yields None when it must wait for more."""

import re
from collections.abc import Generator
from typing import TypeVar

from forerun.chat.parts import Part
from forerun.text.stops import start_of_unfinished

_Result = TypeVar("_Result")
Parser = Generator[Part | None, None, _Result]
Wait = Generator[None, None, _Result]
"""A parser that yields no parts."""

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what the parser reads."""


class Cursor:
    """A place in a growing text. How the text was cut up changes what no method returns, except for `piece`."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self._forgotten = 0

    @property
    def offset(self) -> int:
        """Characters read since the text began."""
        return self._forgotten + self.at

    def forget(self) -> None:
        """No parser will go back before this place."""
        self._forgotten, self.text, self.at = self.offset, self.text[self.at :], 0

    def sees(self, *tags: str) -> Wait[str]:
        """The one of `tags` that comes next, or nothing. None of them may begin another."""
        while True:
            if found := next((tag for tag in tags if self.text.startswith(tag, self.at)), ""):
                return found
            left = len(self.text) - self.at
            if self.ended or not any(len(tag) > left and tag.startswith(self.text[self.at :]) for tag in tags):
                return ""
            yield None

    def take(self, *tags: str) -> Wait[str]:
        found = yield from self.sees(*tags)
        self.at += len(found)
        return found

    def expect(self, *tags: str) -> Wait[str]:
        """One of `tags`, after any space."""
        yield from self.space()
        if not (found := (yield from self.take(*tags))):
            raise Malformed
        return found

    def run(self, characters: re.Pattern[str]) -> Wait[str]:
        """The longest run that a pattern such as `[a-z]*` matches."""
        pieces = []
        while True:
            found = characters.match(self.text, self.at)
            assert found
            pieces.append(found[0])
            self.at = found.end()
            if self.ended or self.at < len(self.text):
                return "".join(pieces)
            yield None

    def space(self) -> Wait[str]:
        return self.run(_SPACE)

    def characters(self, count: int) -> Wait[str]:
        while len(self.text) < self.at + count:
            if self.ended:
                raise Malformed
            yield None
        self.at += count
        return self.text[self.at - count : self.at]

    def piece(self, *tags: str) -> Wait[str]:
        """Some of the text before the first of `tags`. It is empty only at such a tag, or at the end."""
        while True:
            end = len(self.text)
            for tag in tags:
                if (place := self.text.find(tag, self.at, end + len(tag) - 1)) >= 0:
                    end = place
            is_at_tag = end == self.at < len(self.text)
            if not self.ended:
                ending = self.text[max(self.at, len(self.text) - max(map(len, tags), default=0)) :]
                unfinished = min((start_of_unfinished(tag, ending) for tag in tags), default=len(ending))
                end = min(end, len(self.text) - len(ending) + unfinished)
            if end > self.at or is_at_tag or self.ended:
                start, self.at = self.at, end
                return self.text[start:end]
            yield None

    def until(self, *tags: str) -> Wait[str]:
        """All the text before the first of `tags`, or before the end."""
        pieces = []
        while piece := (yield from self.piece(*tags)):
            pieces.append(piece)
        return "".join(pieces)
