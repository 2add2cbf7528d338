"""Standard error, where everything but a command's result goes, and text made harmless for a terminal."""

import io
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with each character that would command a terminal spelled out, as in `\\x1b`. Newlines and tabs stay."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def console(*, stderr: bool = True) -> Console:
    """A console that takes strings as text, never as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def notice(message: str, style: str = "") -> None:
    """Tell the user something, on standard error."""
    console().print(printable(message), style=style, soft_wrap=True)


def progress_bar() -> Progress:
    """A bar on standard error that draws itself only on a terminal, and leaves nothing behind."""
    errors = console()
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=errors,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=1,
        disable=not errors.is_terminal,
    )


@contextmanager
def staged_progress(first: str = "Starting") -> Iterator[Callable[[str, float], None]]:
    """Takes what is being done and the share of it that is. A log file gets a line for each tenth, and no bar."""
    with progress_bar() as bar:
        task = bar.add_task(first, total=100)
        shown = -1

        def show(doing: str, share: float) -> None:
            nonlocal shown
            bar.update(task, description=doing, completed=int(100 * share))
            if bar.disable and int(10 * share) != shown:
                shown = int(10 * share)
                notice(f"{doing} ({share:.0%})")

        yield show


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            notice(f"{record.levelname.capitalize()}: {self.format(record)}", style="yellow")
        else:
            notice(self.format(record), style="dim")


@contextmanager
def prepare_terminal() -> Iterator[None]:
    """Show the engine's log as notices, and let no character fail to print whatever the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    logger, handler = logging.getLogger("forerun"), _NoticeHandler()
    level, others = logger.level, logger.handlers
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers = others
        logger.setLevel(level)
