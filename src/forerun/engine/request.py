"""The handle by which a client adds a request, hears of it and aborts it."""

import logging
from collections.abc import Callable
from contextlib import suppress

from forerun.outputs import Update
from forerun.step import Admission

logger = logging.getLogger("forerun.engine")


class Request:
    """Once it is added to an engine, it always ends: each of its samples gets an update with a `finish_reason`.

    That holds after an abort, a fault of the request's own, and the engine's failure or closing.
    """

    def __init__(
        self, admissions: list[Admission], on_update: Callable[[Update], None], on_abort: Callable[["Request"], None]
    ) -> None:
        """There is an admission for each sample. `on_update` runs between two steps, so it must be quick.

        `on_abort` is the `abort` of the core that it is for, or of that core's thread.
        """
        self.admissions = admissions
        self._on_update = on_update
        self._on_abort = on_abort
        self._unfinished = set(range(len(admissions)))

    def abort(self) -> None:
        """Within a step, its unfinished samples end with "abort". It does nothing to one that has not been started."""
        self._on_abort(self)

    def deliver(self, update: Update) -> bool:
        """Call back. If the callback raises, the request ends with "error", and this returns False."""
        if update.index not in self._unfinished:
            return True
        try:
            self._on_update(update)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Even SystemExit, which would end the thread that all requests share.
            logger.exception("A request failed because its callback raised.")
            self.fail(f"The answer could not be read: {type(error).__name__}: {error}", first=update.index)
            return False
        if update.finish_reason is not None:
            self._unfinished.discard(update.index)
        return True

    def fail(self, cause: str, first: int = 0) -> None:
        """End each unfinished sample with "error".

        Sample `first` goes first: a callback that noted its end and then raised must not see the request end twice.
        """
        unfinished, self._unfinished = self._unfinished, set()
        for index in sorted(unfinished, key=lambda index: (index != first, index)):
            with suppress(BaseException):
                self._on_update(Update(index, finish_reason="error", error=cause))
