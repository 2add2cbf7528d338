"""Finds the reasoning and the calls in a model's text as it arrives. How the text is cut up changes nothing."""

import re
from dataclasses import dataclass, field
from typing import Literal

from forerun.chat import syntaxes, values
from forerun.chat.cursor import Cursor, Malformed, Parser
from forerun.chat.formats import CALL, CHANNEL, END, END_CALL, HERMES, MESSAGE, START, CallFormat
from forerun.chat.parts import CallStart, Part, Reasoning, Text, joined
from forerun.chat.thoughts import THINK, ThoughtFormat

_RECIPIENT = re.compile(r"to=functions\.([\w.:-]+)")
_LONGEST_HEADER = 256


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What an answer may hold."""

    tools: syntaxes.Tools = field(default_factory=dict)
    calls: CallFormat = HERMES
    openers: tuple[str, ...] = (CALL,)
    bare_openings: tuple[str, ...] = ("{", "[{")
    """How a call without an opener begins. Such a one must open the answer or follow another call."""
    bare_openers: tuple[str, ...] = ()
    """How a call without an opener begins if it may stand anywhere. It counts only once it is whole."""
    only_own_syntax: bool = False
    many_calls: bool = True
    only_calls: bool = False
    """A grammar forces them, so a beginning that was cut off is no text."""
    eager: bool = False
    """Whether a call's parts come as they are written. Otherwise one that turns out broken comes out as text."""
    thoughts: ThoughtFormat | None = THINK
    thoughts_anywhere: bool = False
    """Whether a block may follow text. Otherwise its tag there is taken for a mention."""
    begins_in: Literal["opening", "thoughts", "answer"] = "opening"
    """Where the prompt has left off."""


class FreeReader:
    """Reads an answer in which the model may reason and may call tools. A call that it only thinks of is not made."""

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._openers = expected.openers if expected.tools else ()
        self._bare_openers = expected.bare_openers if expected.tools else ()
        self._cursor = Cursor()
        self._parser = self._answer()
        self._calls = 0
        self.has_broken_call = False
        """Whether a call was given out and then broke off, so that its arguments are not valid JSON."""
        self.thought_spans: list[tuple[int, int]] = []
        """Where each block of thoughts begins and ends in the text, once it has ended."""

    def feed(self, text: str, final: bool) -> list[Part]:
        self._cursor.text += text
        self._cursor.ended = final
        return joined(iter(lambda: next(self._parser, None), None))

    def _answer(self) -> Parser[None]:
        cursor, thoughts = self._cursor, self._expected.thoughts
        if thoughts and self._expected.begins_in == "thoughts":
            yield from self._thoughts(thoughts.closer, start=0)
        while True:
            space = yield from cursor.space()
            if self._calls:
                space = ""
                while (yield from cursor.take(";", END_CALL, self._expected.calls.closer or ";")):
                    yield from cursor.space()
            start = cursor.offset
            if thoughts and (yield from cursor.take(thoughts.opener)):
                yield Reasoning(space + thoughts.opener, is_tag=True)
                yield from self._thoughts(thoughts.closer, start)
                continue
            if thoughts and self.thought_spans and (yield from cursor.take(thoughts.closer)):
                # A model whose thoughts were cut off may close them again.
                yield Reasoning(space + thoughts.closer, is_tag=True)
                continue
            opener = yield from cursor.take(*self._openers)
            if (opener or (yield from self._sees_bare_call())) and (yield from self._try(self._list_or_call())):
                continue
            if not opener and (yield from cursor.sees(*self._bare_openers)):
                if (yield from self._try(self._list_or_call(), eager=False)):
                    continue
                opener = yield from cursor.take(*self._bare_openers)
            if self._expected.only_calls:
                yield from cursor.until()
                return
            yield Text(space + opener)
            if not (yield from self._text()):
                return

    def _thoughts(self, closer: str, start: int) -> Parser[None]:
        while piece := (yield from self._cursor.piece(closer)):
            self._cursor.forget()
            yield Reasoning(piece)
        yield Reasoning((yield from self._cursor.take(closer)), is_tag=True)
        self.thought_spans.append((start, self._cursor.offset))

    def _text(self) -> Parser[bool]:
        """Text, and whether a call or a block of thoughts may follow it."""
        cursor, thoughts, starts = self._cursor, self._expected.thoughts, (*self._openers, *self._bare_openers)
        if thoughts and self._expected.thoughts_anywhere:
            starts, thoughts = (*starts, thoughts.opener), None
        elif not starts:
            thoughts = None
        while True:
            while piece := (yield from cursor.piece(*starts, *([thoughts.opener] if thoughts else []))):
                cursor.forget()
                yield Text(piece)
            if thoughts is None or not (yield from cursor.take(thoughts.opener)):
                return bool((yield from cursor.sees(*starts)))
            # In the middle of a text the tag may only be a mention, so it hides calls only if its block is closed.
            after_tag = cursor.at
            yield from cursor.until(thoughts.closer)
            if not (yield from cursor.take(thoughts.closer)):
                cursor.at = after_tag
            yield Text(thoughts.opener + cursor.text[after_tag : cursor.at])

    def _sees_bare_call(self) -> Parser[bool]:
        return bool(self._expected.tools and (yield from self._cursor.sees(*self._expected.bare_openings)))

    def _list_or_call(self) -> Parser[None]:
        cursor, expected = self._cursor, self._expected
        yield from cursor.space()
        listed, first = not expected.only_own_syntax and (yield from cursor.take("[")), True
        while (yield from values.goes_on(cursor, "]", first)) if listed else first:
            is_json = not expected.only_own_syntax and (yield from cursor.sees("{"))
            syntax = syntaxes.json_call if is_json else expected.calls.syntax or syntaxes.json_call
            yield from syntax(cursor, expected.tools)
            first = False

    def _try(self, calls: Parser[None], eager: bool = True) -> Parser[bool]:
        """Whether `calls` finds any. What it cannot read is left for others, unless it has been given out."""
        before, unread = self._calls, self._cursor.at
        held: list[Part] = []
        given_out = False
        try:
            for part in calls:
                wanted = self._expected.many_calls or not self._calls
                if part is syntaxes.WHOLE:
                    yield from held if wanted else ()
                    held, given_out, unread = [], False, self._cursor.at
                    self._calls += 1
                elif part is None or (wanted and eager and self._expected.eager):
                    given_out |= part is not None
                    yield part
                else:
                    held.append(part)
            if self._calls > before:
                return True
        except Malformed:
            if given_out:  # Its arguments stay unclosed, so no client can take them for whole.
                self._calls += 1
                self.has_broken_call = True
                return True
        self._cursor.at = unread
        return self._calls > before


class ChannelReader(FreeReader):
    """Reads gpt-oss's messages, whose headers say which are thoughts and which are calls."""

    def _answer(self) -> Parser[None]:
        cursor, begins_in = self._cursor, self._expected.begins_in
        if begins_in == "thoughts":
            yield from self._thoughts(END, start=0)
        elif begins_in == "answer":
            yield from self._body(may_be_calls=True)
        while True:
            start = cursor.offset
            header = yield from cursor.until(MESSAGE)
            if not (yield from cursor.take(MESSAGE)):
                if not any(mark in header for mark in (START, CHANNEL, END, "to=")):
                    yield Text(header)
                return
            recipient = _RECIPIENT.search(header[-_LONGEST_HEADER:])
            if recipient and recipient[1] in self._expected.tools:
                if (yield from self._try(syntaxes.with_arguments(cursor, CallStart(recipient[1])))):
                    yield from cursor.until(END, START)
                    continue
            elif f"{CHANNEL}analysis" in header:
                yield from self._thoughts(END, start)
                continue
            yield from self._body(may_be_calls=not recipient)

    def _body(self, may_be_calls: bool) -> Parser[None]:
        """A grammar may force calls where the answer would stand."""
        if may_be_calls and (yield from self._sees_bare_call()):
            yield from self._try(self._list_or_call())
        while piece := (yield from self._cursor.piece(END)):
            self._cursor.forget()
            yield Text("" if self._expected.only_calls else piece)
