"""Where Forerun's few log lines go when the application has not said."""

import logging
import sys

_logger = logging.getLogger("forerun")


class _FallbackHandler(logging.Handler):
    """Writes to standard error until the application has a handler of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers or len(_logger.handlers) > 1:
            return
        try:
            print(f"forerun: {self.format(record)}", file=sys.stderr)
        except (OSError, ValueError):
            self.handleError(record)


def show_notices() -> None:
    """Show lines from INFO up, unless the application has configured logging."""
    if _logger.hasHandlers():
        return
    _logger.addHandler(_FallbackHandler())
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)
