"""Options that several commands have, beside the settings' own flags."""

from typing import Annotated

import typer

from forerun.chat.thoughts import Effort
from forerun.errors import InputError

KEY_VARIABLES = ("FORERUN_API_KEY", "VLLM_API_KEY")
"""Where a server's API key is looked for, in order."""


def _known_encoding(name: str | None) -> str | None:
    try:
        "a".encode("utf-8" if name is None else name)
    except (LookupError, ValueError):
        raise InputError(f"--encoding {name!r} is unknown. Name one such as utf-8 or cp1251.") from None
    return name


Raw = Annotated[
    bool,
    typer.Option(
        "--raw", help="Continue the prompt as it is, without the chat template. A model that has none always does."
    ),
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message to put first.")]
ReasoningEffort = Annotated[Effort | None, typer.Option(help="How long a model that reasons may do so.")]
Encoding = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The encoding of the file or the pipe that is read, such as cp1251.",
        callback=_known_encoding,
    ),
]
Color = Annotated[
    bool | None,
    typer.Option(
        "--color/--no-color",
        help="Colour accepted guesses: green for a draft model or head, cyan for lookup, magenta for others. "
        "Thoughts are dimmed. By default on a terminal, unless NO_COLOR is set.",
    ),
]
Stats = Annotated[
    bool, typer.Option("--stats", help="Show acceptance by depth and by drafter, and why passes made no guess.")
]


def require_file(encoding: str | None, file: object, flag: str) -> None:
    if encoding is not None and file is None:
        raise InputError(f"--encoding is for the file of {flag}. Give that too, or leave it out.")
