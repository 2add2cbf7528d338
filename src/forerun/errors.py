"""Errors whose message is written for the user: it names the cause and the way out."""

import reprlib


class ForerunError(Exception):
    """Base of Forerun's errors. The command line shows them without a traceback."""


class InputError(ForerunError, ValueError):
    """An argument, prompt or file that cannot be used. Nothing else is harmed."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        """The argument or the request's field that is at fault, where it is known."""


class PromptTooLongError(InputError):
    """A prompt that leaves no room for an answer. Shortening it helps, which the server tells clients by a code."""


class ModelError(ForerunError, ValueError):
    """A model that cannot be found, read or fitted in memory."""


class GenerationError(ForerunError, RuntimeError):
    """A request failed while it ran, or the engine has stopped."""


def shown(value: object) -> str:
    """A user's value for a message: short, and with nothing that a terminal would act on."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number that large"
    return reprlib.repr(value)
