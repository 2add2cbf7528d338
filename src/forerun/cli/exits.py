"""How a command ends when it cannot finish: one message and an exit status."""

import errno
import os
import sys
from contextlib import suppress
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from forerun.cli.terminal import notice
from forerun.errors import ForerunError, InputError

FAILED = 1
"""The model, the engine or the disk failed, or compared texts differed."""
BAD_INPUT = 2
"""An argument, a prompt or a file was bad."""
ROWS_FAILED = 3
"""A batch job finished, but some rows failed."""
INTERRUPTED = 130
"""Ctrl-C stopped it."""
PIPE_CLOSED = 141
"""The reader of the output closed it."""


class Commands(TyperGroup):
    """Runs a command, and ends without a traceback for every failure that is not a bug."""

    def invoke(self, ctx: Any) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except ForerunError as error:
            _end(f"Error: {error}", BAD_INPUT if isinstance(error, InputError) else FAILED)
        except KeyboardInterrupt:
            _end("Interrupted.", INTERRUPTED)
        except BrokenPipeError:
            _end("Stopped, because the reader of the output closed it.", PIPE_CLOSED)
        except MemoryError:
            _end("Error: Out of memory. Close other programs, or try --quantization int8.", FAILED)
        except OSError as error:
            _end(f"Error: {_describe(error)}", FAILED)


def _describe(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full, so {error.filename or 'the output'} cannot be written. Free some space and rerun."
    if error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    return str(error)


def _end(message: str, status: int) -> NoReturn:
    with suppress(OSError):
        notice(message, style="red" if status in (FAILED, BAD_INPUT) else "")
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            # Python flushes again as it exits, and would then print this error and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    raise typer.Exit(status)
