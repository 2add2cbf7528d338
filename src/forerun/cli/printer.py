"""Writes an answer to standard output as it comes."""

import sys
from collections.abc import Iterable

import typer

from forerun.chat.attribution import Attribution
from forerun.chat.parts import Part, Reasoning, Text
from forerun.cli.terminal import console, printable
from forerun.outputs import Update

DRAFTERS = ("model", "head", "eagle3", "mtp", "dflash", "dspark", "assistant")
_COLORS = dict.fromkeys(DRAFTERS, "green") | {"lookup": "cyan"}
_OTHER_COLOR = "magenta"


class Printer:
    """Writes one sample. A file or a pipe gets its text exactly; a terminal gets it `printable`.

    In colour, accepted guesses are coloured by drafter, and thoughts are dimmed and lose their tags.
    """

    def __init__(self, color: bool | None) -> None:
        screen = console(stderr=False)
        self.color = screen.is_terminal and not screen.no_color if color is None else color
        self._exact = not (self.color or sys.stdout.isatty())
        self._attribution = Attribution()
        self._line_is_open = False
        self._thinking = False

    def write(self, update: Update, parts: Iterable[Part] | None = None) -> None:
        """`parts` are what a reader has made of the update."""
        if self.color:
            self._attribution.add(update)
        self.write_parts(parts if self.color and parts is not None else [Text(update.text)])

    def write_parts(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if not isinstance(part, Text | Reasoning) or not part.text:
                continue
            if self._thinking and isinstance(part, Text):
                self.end_line()
                print()
            self._thinking = isinstance(part, Reasoning)
            for text, source in self._attribution.runs(part.text):
                self._put(text, source)
        sys.stdout.flush()

    def end_line(self) -> None:
        if self._line_is_open:
            self._line_is_open = False
            print(flush=True)

    def _put(self, text: str, source: str | None) -> None:
        self._line_is_open = not text.endswith("\n")
        if not self._exact:
            text = printable(text)
        if self.color and (source is not None or self._thinking):
            color = None if source is None else _COLORS.get(source, _OTHER_COLOR)
            text = typer.style(text, fg=color, dim=self._thinking or None)
        sys.stdout.write(text)
