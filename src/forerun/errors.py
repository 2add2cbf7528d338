"""Errors whose message is written for the user: it names the cause and the way out."""


class ForerunError(Exception):
    """Base of every error that a front shows without a traceback."""


class InputError(ForerunError, ValueError):
    """An argument, prompt or file that cannot be used. Nothing else is harmed."""


class PromptTooLongError(InputError):
    """A prompt that leaves no room for an answer. Shortening it helps, which the server tells clients by a code."""


class ModelError(ForerunError, ValueError):
    """A model that cannot be found, read or fitted in memory."""


class GenerationError(ForerunError, RuntimeError):
    """A request failed while it ran, or the engine has stopped."""
