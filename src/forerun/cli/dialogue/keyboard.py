"""The user's side of a conversation."""

import io
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.cli.terminal import notice
from forerun.errors import InputError


class Command(NamedTuple):
    name: str
    argument: str = ""


def read_messages(commands: Sequence[str], encoding: str | None = None) -> Iterator[str | Command]:
    """Each message or command, until the input ends. From a pipe or a file, each line is one."""
    for text in _typed(commands) if sys.stdin.isatty() else _piped(encoding):
        words = text.split(maxsplit=1)
        if text.startswith("/") and words[0] in commands:
            yield Command(*words)
        else:  # A pasted block of code needs the indentation of its first line.
            yield re.sub(r"\A\s*\n", "", text) if "\n" in text else text.lstrip()


def _piped(encoding: str | None) -> Iterator[str]:
    """A program may wait for each answer, so the lines are decoded as they come, and no encoding is detected."""
    assert isinstance(sys.stdin, io.TextIOWrapper)
    sys.stdin.reconfigure(encoding=encoding or "utf-8-sig", errors="strict")
    try:
        yield from filter(None, map(str.rstrip, sys.stdin))
    except UnicodeError:
        raise InputError(f"Standard input is not {encoding or 'UTF-8'} text. Name its --encoding.") from None


def _typed(commands: Sequence[str]) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    keys.add("c-c")(lambda event: event.current_buffer.reset())
    # The history stays in memory, and the prompt stays out of a standard output that goes to a file.
    session: PromptSession[str] = PromptSession(
        "\n> ", key_bindings=keys, prompt_continuation="  ", output=create_output(always_prefer_tty=True)
    )
    while True:
        try:
            text = session.prompt().rstrip()
        except EOFError:
            return
        if re.fullmatch(r"/[a-z?]*", text) and text not in commands:
            notice(f"The commands are {', '.join(commands)}. To send {text} as a message, put a space before it.")
        elif text:
            yield text
