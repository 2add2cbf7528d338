"""A request that has passed its checks."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from forerun.outputs import Update
from forerun.step import Admission

logger = logging.getLogger("forerun.engine")


@dataclass(eq=False)
class Request:
    """The handle that `Engine.submit` returns."""

    admissions: list[Admission]
    """One for each sample."""
    _on_update: Callable[[Update], None] | None
    _on_abort: Callable[["Request"], None]

    def abort(self) -> None:
        """From any thread, any number of times. Within a step, its unfinished samples end with "abort"."""
        self._on_abort(self)

    def deliver(self, update: Update) -> None:
        """Call back. A callback that raises is not called again, and its request is aborted."""
        if self._on_update is None:
            return
        try:
            self._on_update(update)
        except BaseException:  # Even SystemExit, which would end the thread that all requests share.
            logger.exception("A request was aborted because its callback raised.")
            self._on_update = None
            self.abort()
